/* Stands in for libnvidia-ml, with the calls that the agent and NVIDIA's toolkit need.
   VERSION and LIMITS, the file that records each memory limit, are given to the compiler. */

#include <stdio.h>
#include <string.h>

enum { OK, INVALID = 2, NOT_SUPPORTED, NOT_FOUND = 6, UNKNOWN = 999, CARDS = 4 };
typedef unsigned long long bytes;
typedef const unsigned *card;

static const unsigned indexes[CARDS] = {0, 1, 2, 3};

int nvmlInit_v2(void) { return OK; }
int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "the stand-in says no"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, VERSION), OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = CARDS, OK; }
int nvmlDeviceGetName(card c, char *text, unsigned size) { return snprintf(text, size, "Test GPU"), OK; }
int nvmlDeviceGetIndex(card c, unsigned *index) { return *index = *c, OK; }
int nvmlDeviceIsMigDeviceHandle(card c, unsigned *is) { return *is = 0, OK; }
int nvmlDeviceGetMigMode(card c, unsigned *now, unsigned *next) { return NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(card c, unsigned *count) { return *count = 0, OK; }

/* Never the index, so that a mix-up shows. */
int nvmlDeviceGetMinorNumber(card c, unsigned *minor) { return *minor = (*c + 1) % CARDS, OK; }

int nvmlDeviceGetUUID(card c, char *text, unsigned size) {
    return snprintf(text, size, "GPU-00000000-0000-4000-8000-%012u", *c), OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card *c) {
    return index < CARDS ? (*c = indexes + index, OK) : INVALID;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, card *c) {
    char own[96];
    for (*c = indexes; *c < indexes + CARDS; ++*c)
        if (nvmlDeviceGetUUID(*c, own, sizeof own), !strcmp(own, uuid)) return OK;
    return NOT_FOUND;
}

struct memory { unsigned version; bytes total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(card c, struct memory *m) {
    return *m = (struct memory){m->version, 32ULL << 30, 0, 32ULL << 30, 0}, OK;
}

struct pci { char short_id[16]; unsigned numbers[5]; char id[32]; };
int nvmlDeviceGetPciInfo_v3(card c, struct pci *p) {
    return *p = (struct pci){0}, snprintf(p->id, sizeof p->id, "00000000:F%u:00.0", *c), OK;
}

struct limits { const char *cgroup; bytes soft, hard; };
/* As a driver that has the limit answers for the root cgroup. */
int nvmlDeviceGetMemoryLimits_v1(card c, struct limits *l) { return NOT_SUPPORTED; }
int nvmlDeviceSetMemoryLimits_v1(card c, struct limits *l) {
    FILE *file = fopen(LIMITS, "a");
    return file ? (fprintf(file, "%u %llu\n", *c, l->hard >> 20), fclose(file), OK) : UNKNOWN;
}
