/* Three devices, of which the last is a MIG slice. A handle is its number, plus one. */
#include <stdlib.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
  *handle = index + 1;
  return index < 3 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
  return nvmlDeviceGetHandleByIndex_v2(atoi(uuid + 4), handle);
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *gpu_and_memory) {
  gpu_and_memory[0] = handle == 1 ? 25 : 75;
  gpu_and_memory[1] = 1;
  return handle == 3 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *total_free_used) {
  total_free_used[0] = 8000;
  total_free_used[2] = 1000 * handle;
  total_free_used[1] = total_free_used[0] - total_free_used[2];
  return SUCCESS;
}
