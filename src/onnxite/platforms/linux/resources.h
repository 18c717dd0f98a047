/* How much of the machine this process may use. resources.py is the same for Python. */

#ifndef CGROUPS /* a test names mocks */
#define CGROUPS "/sys/fs/cgroup"
#define MEMBERSHIP "/proc/self/cgroup"
#define MOUNTS "/proc/self/mountinfo"
#endif

#define NO_LIMIT INT64_MAX
typedef int64_t (*LimitReader)(const char *folder);

static int64_t lesserOf(int64_t a, int64_t b) { return a < b ? a : b; }

/* Without its end. `line` is a buffer for getline, and a file that is NULL has no lines. */
static bool nextLine(FILE *file, char **line, size_t *capacity) {
    if (!file || getline(line, capacity, file) < 0) return false;
    (*line)[strcspn(*line, "\n")] = 0;
    return true;
}

static void endLines(FILE *file, char *line) {
    if (file) fclose(file);
    free(line);
}

/* The word at `position` of the line that starts with `label`, unless it is no number, as "max". */
static int64_t numberIn(const char *folder, const char *name, const char *label, int position) {
    char path[PATH_MAX], *line = NULL;
    size_t capacity = 0;
    int64_t number = NO_LIMIT;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return NO_LIMIT;
    FILE *file = fopen(path, "re");
    while (nextLine(file, &line, &capacity)) {
        if (strncmp(line, label, strlen(label))) continue;
        char *word = line;
        while (position--) strsep(&word, " ");
        size_t digits = word ? strspn(word, "0123456789") : 0;
        if (digits && digits <= 18) /* a longer one is how version 1 spells "max" */
            for (number = 0; digits--; word++) number = 10 * number + (*word - '0');
        break;
    }
    endLines(file, line);
    return number;
}

static bool isListed(const char *name, const char *list) {
    for (;; list++) {
        size_t length = strcspn(list, ",");
        if (length == strlen(name) && !strncmp(list, name, length)) return true;
        if (!*(list += length)) return false;
    }
}

static void unescapeOctal(char *text) {
    const char *from = text;
    for (; *from; text++) {
        bool isEscape = *from == '\\' && strspn(from + 1, "01234567") >= 3;
        *text = isEscape ? (char)((from[1] & 7) << 6 | (from[2] & 7) << 3 | (from[3] & 7)) : *from;
        from += isEscape ? 4 : 1;
    }
    *text = 0;
}

/* The limits of a group and of all above it apply. `below` is its path from the mount's point. */
static int64_t tightestAbove(const char *point, const char *below, LimitReader limitOf) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s", point, below) >= (int)sizeof folder) return NO_LIMIT;
    int64_t limit = limitOf(folder);
    for (char *slash; (slash = strrchr(folder + strlen(point), '/'));) {
        *slash = 0;
        limit = lesserOf(limit, limitOf(folder));
    }
    return limit;
}

/* This process's group, as a path that starts with a slash, or is empty. */
static void findGroup(const char *controller, char group[PATH_MAX]) {
    FILE *file = fopen(MEMBERSHIP, "re");
    char *line = NULL;
    size_t capacity = 0;
    *group = 0;
    while (!*group && nextLine(file, &line, &capacity)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *names = strsep(&rest, ":");
        if (rest && isListed(controller, names)) snprintf(group, PATH_MAX, "%s", rest);
    }
    endLines(file, line);
}

static bool isSameFile(const char *a, const char *b) {
    struct stat x, y;
    return !stat(a, &x) && !stat(b, &y) && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}

/* Version 2 has one hierarchy, with the controller "". A container sees only its own group and
 * those below, though its path may be spelled from the host's root. */
static int64_t groupLimit(const char *controller, LimitReader limitOf) {
    char group[PATH_MAX], usual[sizeof CGROUPS + sizeof "/memory"], *line = NULL;
    size_t capacity = 0;
    int64_t limit = NO_LIMIT;
    bool sawUsual = false;
    findGroup(controller, group);
    snprintf(usual, sizeof usual, "%s/%s", CGROUPS, controller);
    FILE *file = fopen(MOUNTS, "re");
    while (nextLine(file, &line, &capacity)) {
        const char *kind = strstr(line, *controller ? " - cgroup " : " - cgroup2 ");
        if (!kind || (*controller && !isListed(controller, strrchr(kind, ' ') + 1))) continue;
        char *rest = line;
        for (int skipped = 0; skipped < 3; skipped++) strsep(&rest, " ");
        char *root = strsep(&rest, " "), *point = strsep(&rest, " ");
        if (!point) continue;
        unescapeOctal(root);
        unescapeOctal(point);
        size_t hidden = strcmp(root, "/") ? strlen(root) : 0;
        if (strncmp(group, root, hidden) || (group[hidden] && group[hidden] != '/')) continue;
        limit = lesserOf(limit, tightestAbove(point, group + hidden, limitOf));
        sawUsual |= isSameFile(point, usual);
    }
    endLines(file, line);
    return sawUsual ? limit : lesserOf(limit, tightestAbove(usual, group, limitOf));
}

static int64_t coresFor(int64_t quota, int64_t period) {
    if (!quota || !period || quota == NO_LIMIT || period == NO_LIMIT) return NO_LIMIT;
    return (quota - 1) / period + 1;
}

static int64_t coresInV2(const char *folder) {
    return coresFor(numberIn(folder, "cpu.max", "", 0), numberIn(folder, "cpu.max", "", 1));
}

static int64_t coresInV1(const char *folder) {
    return coresFor(numberIn(folder, "cpu.cfs_quota_us", "", 0), numberIn(folder, "cpu.cfs_period_us", "", 0));
}

static int64_t memoryInV2(const char *folder) { return numberIn(folder, "memory.max", "", 0); }

/* Only memory.stat tells of the groups above a mount's root. */
static int64_t memoryInV1(const char *folder) {
    return lesserOf(numberIn(folder, "memory.limit_in_bytes", "", 0),
                    numberIn(folder, "memory.stat", "hierarchical_memory_limit ", 1));
}

static int64_t groupCores(void) { return lesserOf(groupLimit("", coresInV2), groupLimit("cpu", coresInV1)); }

/* Those of the process, which are its main thread's, and of this thread: where the workers run. */
static int64_t allowedCpus(void) {
    cpu_set_t allowed, own;
    if (sched_getaffinity(getpid(), sizeof allowed, &allowed) || sched_getaffinity(0, sizeof own, &own))
        return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_OR(&allowed, &allowed, &own);
    return CPU_COUNT(&allowed);
}

static int usableCpus(void) { return (int)lesserOf(allowedCpus(), groupCores()); }

static int64_t usableMemory(void) {
    int64_t machine = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return lesserOf(machine, lesserOf(groupLimit("", memoryInV2), groupLimit("memory", memoryInV1)));
}
