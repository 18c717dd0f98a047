#define WIN32_LEAN_AND_MEAN
#define NOGDI
#include <malloc.h>
#include <stdbool.h>
#include <stdint.h>
#include <windows.h>

__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...);

typedef SRWLOCK Lock;
static void initLock(Lock *lock) { InitializeSRWLock(lock); }
static void destroyLock(Lock *lock) { (void)lock; }
static void takeLock(Lock *lock) { AcquireSRWLockExclusive(lock); }
static void releaseLock(Lock *lock) { ReleaseSRWLockExclusive(lock); }

static void freeBlock(void *block) { _aligned_free(block); }

static void failSystem(const char *action, const char *path) {
    DWORD code = GetLastError();
    WCHAR wide[256] = {0};
    char cause[768] = {0};
    FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK,
                   NULL, code, 0, wide, ARRAYSIZE(wide), NULL);
    WideCharToMultiByte(CP_UTF8, 0, wide, -1, cause, sizeof cause - 1, NULL, NULL);
    fail("cannot %s '%s': %s", action, path, cause);
}

/* It may be renamed or replaced while it is open, but not written over. */
static HANDLE openFile(const char *path) {
    int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
    WCHAR *wide = length ? calloc(length, sizeof *wide) : NULL;
    HANDLE file = INVALID_HANDLE_VALUE;
    if (wide && MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length))
        file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    if (file == INVALID_HANDLE_VALUE) failSystem("read", path);
    free(wide);
    return file;
}

static void *mapWeights(const char *path, size_t size) {
    HANDLE file = openFile(path), mapping = NULL;
    LARGE_INTEGER found;
    void *weights = NULL;
    if (file == INVALID_HANDLE_VALUE) return NULL;
    if (!GetFileSizeEx(file, &found)) {
        failSystem("read", path);
    } else if ((size_t)found.QuadPart != size) {
        fail("'%s' is truncated, or is not this library's weights: it has %lld bytes, not %lld",
             path, (long long)found.QuadPart, (long long)size);
    } else if (!(mapping = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL)) ||
               !(weights = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0))) {
        failSystem("map", path);
    }
    if (mapping) CloseHandle(mapping);
    CloseHandle(file);
    return weights;
}

static void unmapWeights(void *weights, size_t size) {
    (void)size;
    UnmapViewOfFile(weights);
}

static int64_t wallClock(void) {
    LARGE_INTEGER now;
    QueryPerformanceCounter(&now);
    return now.QuadPart;
}

/* A mask covers one group of up to 64 cores, so it counts only if it leaves some out. */
static int usableCpus(void) {
    DWORD_PTR own = 0, machines = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &own, &machines);
    if (own && own != machines) return __builtin_popcountll(own);
    return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

static int64_t usableMemory(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    return GlobalMemoryStatusEx(&status) ? (int64_t)status.ullTotalPhys : INT64_MAX;
}
