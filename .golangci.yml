version: "2"

run:
  build-tags: [interop, dropin]

linters:
  default: standard
  enable:
    - copyloopvar
    - durationcheck
    - errorlint
    - gocritic
    - gocyclo
    - intrange
    - nolintlint
    - predeclared
    - revive
    - unconvert
    - unparam
    - usetesting
    - wastedassign
  settings:
    gocyclo:
      min-complexity: 22
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      - path: ^dropin/ # exported functions have their C names
        text: "var-naming|exported: .* function weft_"

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/weft-rdma/weft]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
