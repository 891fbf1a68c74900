/* Three devices, of which the last is a MIG slice. A handle is its number, plus one. */
#include <string.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
  *handle = index + 1;
  return index < 3 ? SUCCESS : INVALID_ARGUMENT;
}

static const char *UUIDS[] = {"GPU-0a-0b", "GPU-1a-1b", "MIG-2a-2b"};

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
  strncpy(uuid, UUIDS[handle - 1], size);
  return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
  for (*handle = 1; *handle <= 3; ++*handle)
    if (!strcmp(uuid, UUIDS[*handle - 1])) return SUCCESS;
  return INVALID_ARGUMENT;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *gpu_and_memory) {
  gpu_and_memory[0] = handle == 1 ? 25 : 75;
  gpu_and_memory[1] = 1;
  return handle == 3 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(long handle, unsigned long long *fields) {
  enum { TOTAL = 1, RESERVED, FREE, USED };
  fields[TOTAL] = 8000;
  fields[RESERVED] = 480;
  fields[USED] = 1000 * handle;
  fields[FREE] = fields[TOTAL] - fields[RESERVED] - fields[USED];
  return SUCCESS;
}
