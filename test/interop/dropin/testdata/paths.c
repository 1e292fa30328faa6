// Names the device's files to each function that takes a path, and prints what goes wrong.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CLASS "/sys/class/infiniband"
#define STATE CLASS "/weft0/ports/1/state"
#define NODE "/dev/infiniband/uverbs0"

static int failures;

#define CHECK(condition) (errno = 0, (condition) ? 0 : (printf("%s: %m\n", #condition), failures++))

int main(void)
{
	int (*xstat)(int, const char *, struct stat *) = dlsym(RTLD_DEFAULT, "__xstat");
	const char *volatile no_path = NULL;
	static char path[2 * PATH_MAX], resolved[PATH_MAX];
	struct dirent **entries;
	struct stat status;
	struct stat64 status64;
	struct statx extended;

	CHECK(open(STATE, O_RDONLY) >= 0 && errno == 0);
	CHECK(open64("//sys//class/infiniband//weft0/node_guid", O_RDONLY) >= 0);
	CHECK(openat(AT_FDCWD, CLASS "_verbs/uverbs0/ibdev", O_RDONLY) >= 0);
	CHECK(fgets(path, 64, fopen(STATE, "r") ?: stdin) && strcmp(path, "4: ACTIVE\n") == 0);
	CHECK(stat(NODE, &status) == 0 && S_ISCHR(status.st_mode));
	CHECK(lstat64(NODE, &status64) == 0 && S_ISCHR(status64.st_mode));
	CHECK(fstatat(AT_FDCWD, STATE, &status, 0) == 0 && S_ISREG(status.st_mode));
	CHECK(xstat(1, NODE, &status) == 0 && S_ISCHR(status.st_mode));
	CHECK(statx(AT_FDCWD, CLASS, 0, STATX_TYPE, &extended) == 0 && S_ISDIR(extended.stx_mode));
	CHECK(access(NODE, R_OK | W_OK) == 0);
	CHECK(faccessat(AT_FDCWD, STATE, W_OK, 0) == -1 && errno == EACCES);
	CHECK(opendir("/dev/infiniband/"));
	CHECK(scandir(CLASS, &entries, NULL, alphasort) == 3 && strcmp(entries[2]->d_name, "weft0") == 0);
	CHECK(readlink(STATE, path, sizeof path) == -1 && errno == EINVAL);
	CHECK(realpath(STATE, resolved) && access(resolved, R_OK) == 0);
	CHECK(realpath(CLASS, NULL));
	CHECK(lgetxattr(STATE, "user.none", NULL, 0) == -1 && errno != ENOENT);

	CHECK(access(CLASS "/weft1", F_OK) == -1 && errno == ENOENT);
	CHECK(access("/dev/infiniband/uverbs01", F_OK) == -1 && errno == ENOENT);
	CHECK(access("/sys/class/net/lo", F_OK) == 0);
	CHECK(access(no_path, F_OK) == -1 && errno == EFAULT);
	memset(stpcpy(path, CLASS), '/', PATH_MAX);
	CHECK(access(path, F_OK) == -1 && errno == ENAMETOOLONG);
	umask(0);
	CHECK(fstat(open("made", O_CREAT | O_WRONLY, 0641), &status) == 0 && (status.st_mode & 0777) == 0641);
	return failures != 0;
}
