#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...);

typedef pthread_mutex_t Lock;
static void initLock(Lock *lock) { pthread_mutex_init(lock, NULL); }
static void destroyLock(Lock *lock) { pthread_mutex_destroy(lock); }
static void takeLock(Lock *lock) { pthread_mutex_lock(lock); }
static void releaseLock(Lock *lock) { pthread_mutex_unlock(lock); }

static void freeBlock(void *block) { free(block); }

static void *mapWeights(const char *path, size_t size) {
    struct stat status;
    char *weights = MAP_FAILED;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0 || fstat(file, &status)) {
        fail("cannot read '%s': %s", path, strerror(errno));
    } else if ((size_t)status.st_size != size) {
        fail("'%s' is truncated, or is not this library's weights: it has %lld bytes, not %zu",
             path, (long long)status.st_size, size);
    } else if ((weights = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0)) == MAP_FAILED) {
        fail("cannot map '%s': %s", path, strerror(errno));
    }
    if (file >= 0) close(file);
    if (weights == MAP_FAILED) return NULL;
    madvise(weights, size, MADV_HUGEPAGE);
    return weights;
}

static void unmapWeights(void *weights, size_t size) { munmap(weights, size); }

#ifndef __GLIBC__
/* The runtime calls this of glibc's, since there pthread_atfork is in no shared library. */
__attribute__((weak, visibility("hidden")))
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *owner) {
    (void)owner;
    return pthread_atfork(prepare, parent, child);
}
#endif

static int64_t wallClock(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec << 30 | now.tv_nsec;
}

#ifdef __aarch64__
#include <sys/auxv.h>

static bool hasHwcap(int bit) { return getauxval(bit < 64 ? AT_HWCAP : AT_HWCAP2) >> bit % 64 & 1; }
#endif
