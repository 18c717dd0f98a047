#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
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

/* Those of the process, which are its main thread's, and of this thread: where the workers run. */
static int usableCpus(void) {
    cpu_set_t allowed, own;
    if (sched_getaffinity(getpid(), sizeof allowed, &allowed) || sched_getaffinity(0, sizeof own, &own))
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    CPU_OR(&allowed, &allowed, &own);
    return CPU_COUNT(&allowed);
}

static int64_t machineMemory(void) { return (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

static int64_t wallClock(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec << 30 | now.tv_nsec;
}

#ifdef __aarch64__
#include <sys/auxv.h>

static bool hasHwcap(int bit) { return getauxval(bit < 64 ? AT_HWCAP : AT_HWCAP2) >> bit % 64 & 1; }
#endif
