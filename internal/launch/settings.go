package launch

import (
	"fmt"
	"slices"
	"strings"
)

const settingPrefix = "WEFT_"

// settingNames are the variables that a user sets.
var settingNames = []string{"WEFT_ADDR", "WEFT_DIRECT", "WEFT_FAULT", "WEFT_LOG", "WEFT_MPA_REVISION", "WEFT_PATHS", "WEFT_RFC7306", "WEFT_SHM"}

// settingsInForce returns those that are set. The sysfs tree is right only together with them.
func settingsInForce(getenv func(string) string) (variables []Variable) {
	for _, name := range settingNames {
		if value := getenv(name); value != "" {
			variables = append(variables, Variable{name, value})
		}
	}
	return variables
}

// misspeltSettings leaves alone the names that are like no setting's, since other tools have their own.
func misspeltSettings(environ []string) (warnings []error) {
	for _, entry := range environ {
		name, _, _ := strings.Cut(entry, "=")
		word, isOurs := strings.CutPrefix(strings.ToUpper(name), settingPrefix)
		if !isOurs || slices.Contains(settingNames, name) {
			continue
		}
		meant := slices.IndexFunc(settingNames, func(setting string) bool { return isNear(word, strings.TrimPrefix(setting, settingPrefix)) })
		if meant >= 0 {
			warnings = append(warnings, fmt.Errorf("%s is not a setting, and has no effect; did you mean %s?", name, settingNames[meant]))
		}
	}
	return warnings
}

// isNear reports whether word is setting cut short, lengthened a little, or one slip away.
func isNear(word, setting string) bool {
	const shortest, longestTail = 3, 4
	if len(word) >= shortest && strings.HasPrefix(setting, word) || strings.HasPrefix(word, setting) && len(word) <= len(setting)+longestTail {
		return true
	}
	for word != "" && setting != "" && word[0] == setting[0] {
		word, setting = word[1:], setting[1:]
	}
	for word != "" && setting != "" && word[len(word)-1] == setting[len(setting)-1] {
		word, setting = word[:len(word)-1], setting[:len(setting)-1]
	}
	isSwap := len(word) == 2 && setting == string([]byte{word[1], word[0]})
	return isSwap || len(word) <= 1 && len(setting) <= 1
}
