// Shows the device's files where programs expect an adapter's. WEFT_SYSFS names a tree
// that stands for /sys, and /dev/null stands for the device node.
//
// These run for every path that a program names, perhaps in a signal handler or inside
// malloc. So they allocate nothing, and most paths are passed on after a byte or two.

#undef _FILE_OFFSET_BITS // both forms of each function are defined here
#undef _TIME_BITS

#include <alloca.h>
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../shim.h"

#define SYS "/sys"
#define CLASSES SYS "/class/infiniband" // and infiniband_verbs, and so on
#define NODES "/dev/infiniband"
#define NODE NODES "/uverbs0"

// after returns what follows prefix in path, or NULL. Repeated slashes count as one.
static inline const char *after(const char *path, const char *prefix)
{
	for (; *prefix; prefix++) {
		if (*path++ != *prefix)
			return NULL;
		while (*prefix == '/' && *path == '/')
			path++;
	}
	return path;
}

static bool ends_name(const char *rest, const char *separators)
{
	return rest && (!*rest || strchr(separators, *rest));
}

static inline bool is_ours(const char *path)
{
	// The headers promise that it is not NULL, but programs pass that, to get EFAULT or with AT_EMPTY_PATH.
	__asm__("" : "+r"(path));
	return path && *path == '/' && (ends_name(after(path, CLASSES), "/_") || ends_name(after(path, NODES), "/"));
}

static const char *tree_root(void)
{
	const char *root = secure_getenv("WEFT_SYSFS");

	return root && *root == '/' ? root : NULL;
}

static const char *rewrite(const char *path, char buffer[PATH_MAX])
{
	const char *root = tree_root(), *in_sys = after(path, SYS), *rest = in_sys ? in_sys : path;

	if (ends_name(after(path, NODE), ""))
		return "/dev/null";
	if (!root || strlen(root) + strlen(rest) >= PATH_MAX)
		return path;
	stpcpy(stpcpy(buffer, root), rest);
	return buffer;
}

// The buffer lasts until the caller returns, and other paths take no stack for it.
#define REDIRECTED(path) (__builtin_expect(is_ours(path), 0) ? rewrite(path, alloca(PATH_MAX)) : (path))

// REDIRECT interposes on a function that has a parameter named path.
#define REDIRECT(type, name, parameters, ...)           \
	WEFT_PUBLIC type name parameters;               \
	WEFT_HIDES(name)                                \
	type name parameters                            \
	{                                               \
		path = REDIRECTED(path);                \
		return next_##name()(__VA_ARGS__);      \
	}

#define REDIRECT_OPEN(name, parameters, ...)                                    \
	WEFT_HIDES(name)                                                        \
	WEFT_PUBLIC int name parameters                                         \
	{                                                                       \
		va_list rest;                                                   \
		va_start(rest, flags);                                          \
		bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; \
		mode_t mode = creates ? va_arg(rest, mode_t) : 0;               \
		va_end(rest);                                                   \
		path = REDIRECTED(path);                                        \
		return next_##name()(__VA_ARGS__, mode);                        \
	}

REDIRECT_OPEN(open, (const char *path, int flags, ...), path, flags)
REDIRECT_OPEN(open64, (const char *path, int flags, ...), path, flags)
REDIRECT_OPEN(openat, (int dir, const char *path, int flags, ...), dir, path, flags)
REDIRECT_OPEN(openat64, (int dir, const char *path, int flags, ...), dir, path, flags)
REDIRECT(int, __open_2, (const char *path, int flags), path, flags)
REDIRECT(int, __open64_2, (const char *path, int flags), path, flags)
REDIRECT(int, __openat_2, (int dir, const char *path, int flags), dir, path, flags)
REDIRECT(int, __openat64_2, (int dir, const char *path, int flags), dir, path, flags)
REDIRECT(FILE *, fopen, (const char *path, const char *mode), path, mode)
REDIRECT(FILE *, fopen64, (const char *path, const char *mode), path, mode)
REDIRECT(FILE *, freopen, (const char *path, const char *mode, FILE *file), path, mode, file)
REDIRECT(FILE *, freopen64, (const char *path, const char *mode, FILE *file), path, mode, file)

REDIRECT(int, stat, (const char *path, struct stat *status), path, status)
REDIRECT(int, stat64, (const char *path, struct stat64 *status), path, status)
REDIRECT(int, lstat, (const char *path, struct stat *status), path, status)
REDIRECT(int, lstat64, (const char *path, struct stat64 *status), path, status)
REDIRECT(int, fstatat, (int dir, const char *path, struct stat *status, int flags), dir, path, status, flags)
REDIRECT(int, fstatat64, (int dir, const char *path, struct stat64 *status, int flags), dir, path, status, flags)
REDIRECT(int, statx, (int dir, const char *path, int flags, unsigned mask, struct statx *status), dir, path, flags, mask, status)

// Programs built before glibc 2.33, such as conda's, call these, which dlsym no longer finds.
// On 64-bit Linux every version of the structure is the kernel's.
#define OLD_STAT(name, parameters, dir, flags)                                  \
	WEFT_PUBLIC int name parameters                                         \
	{                                                                       \
		(void)version;                                                  \
		path = REDIRECTED(path);                                        \
		return syscall(SYS_newfstatat, dir, path, status, flags);       \
	}

OLD_STAT(__xstat, (int version, const char *path, struct stat *status), AT_FDCWD, 0)
OLD_STAT(__xstat64, (int version, const char *path, struct stat64 *status), AT_FDCWD, 0)
OLD_STAT(__lxstat, (int version, const char *path, struct stat *status), AT_FDCWD, AT_SYMLINK_NOFOLLOW)
OLD_STAT(__lxstat64, (int version, const char *path, struct stat64 *status), AT_FDCWD, AT_SYMLINK_NOFOLLOW)
OLD_STAT(__fxstatat, (int version, int dir, const char *path, struct stat *status, int flags), dir, flags)
OLD_STAT(__fxstatat64, (int version, int dir, const char *path, struct stat64 *status, int flags), dir, flags)

REDIRECT(int, access, (const char *path, int mode), path, mode)
REDIRECT(int, eaccess, (const char *path, int mode), path, mode)
REDIRECT(int, euidaccess, (const char *path, int mode), path, mode)
REDIRECT(int, faccessat, (int dir, const char *path, int mode, int flags), dir, path, mode, flags)

#define SCAN_PARAMETERS(entry) \
	const char *path, struct entry ***list, int (*keep)(const struct entry *), int (*order)(const struct entry **, const struct entry **)

REDIRECT(int, chdir, (const char *path), path)
REDIRECT(DIR *, opendir, (const char *path), path)
REDIRECT(int, scandir, (SCAN_PARAMETERS(dirent)), path, list, keep, order)
REDIRECT(int, scandir64, (SCAN_PARAMETERS(dirent64)), path, list, keep, order)
REDIRECT(int, scandirat, (int dir, SCAN_PARAMETERS(dirent)), dir, path, list, keep, order)
REDIRECT(int, scandirat64, (int dir, SCAN_PARAMETERS(dirent64)), dir, path, list, keep, order)

REDIRECT(ssize_t, readlink, (const char *path, char *target, size_t size), path, target, size)
REDIRECT(ssize_t, readlinkat, (int dir, const char *path, char *target, size_t size), dir, path, target, size)
REDIRECT(ssize_t, __readlink_chk, (const char *path, char *target, size_t size, size_t room), path, target, size, room)
REDIRECT(ssize_t, __readlinkat_chk, (int dir, const char *path, char *target, size_t size, size_t room), dir, path, target, size, room)

REDIRECT(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t size), path, name, value, size)
REDIRECT(ssize_t, lgetxattr, (const char *path, const char *name, void *value, size_t size), path, name, value, size)
REDIRECT(ssize_t, listxattr, (const char *path, char *names, size_t size), path, names, size)
REDIRECT(ssize_t, llistxattr, (const char *path, char *names, size_t size), path, names, size)

// These give the file's true place, in the tree, as they lead out of /sys/class for an adapter.
REDIRECT(char *, canonicalize_file_name, (const char *path), path)
REDIRECT(char *, __realpath_chk, (const char *path, char *resolved, size_t room), path, resolved, room)

// Before glibc 2.36, dlsym finds an old realpath that cannot allocate its result.
WEFT_PUBLIC char *realpath(const char *path, char *resolved)
{
	return __realpath_chk(path, resolved, PATH_MAX);
}
