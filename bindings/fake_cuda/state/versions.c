/* What a driver lacks because it came with a later release of CUDA. Each release's cuda.h is the source. */
#include <string.h>

#include "bindings/fake_cuda/state/state.h"

enum { MOST_NEW_ATTRIBUTES = 6, MOST_NEW_FUNCTIONS = 6, LAST_ATTRIBUTE_OF_12_0 = 129 };

/* Of the functions, only those that the fake implements. */
static const struct {
  int version, attributes[MOST_NEW_ATTRIBUTES];
  const char *functions[MOST_NEW_FUNCTIONS];
} releases[] = {
    {12010, {132}},
    {12020, {130, 131, 134}},
    {12030, {128, 133}, {"cuStreamGetCaptureInfo_v3"}},
    {12040,
     {0},
     {"cuCtxFromGreenCtx", "cuDevResourceGenerateDesc", "cuDevSmResourceSplitByCount", "cuDeviceGetDevResource",
      "cuGreenCtxCreate", "cuGreenCtxDestroy"}},
    {12050, {135}, {"cuCtxRecordEvent", "cuGreenCtxStreamCreate"}},
    {12080, {136, 137, 139, 140, 143}, {"cuEventElapsedTime_v2"}},
    {12090, {138, 141, 142}, {"cuLogsRegisterCallback", "cuLogsUnregisterCallback"}},
    {13000, {144, 145, 146, 147}},
    {13010, {148}},
    {13030, {151, 152, 153, 154, 155, 156}},
    {13040, {149, 150, 157, 158, 161}},
    {13050, {159, 160}},
};

bool has_attribute(int version, int attribute) {
  if (attribute < 1) return false;
  for (size_t i = 0; i < MP_COUNT(releases); i++) {
    for (size_t at = 0; at < MOST_NEW_ATTRIBUTES; at++) {
      if (releases[i].attributes[at] == attribute) return version >= releases[i].version;
    }
  }
  return attribute <= LAST_ATTRIBUTE_OF_12_0;
}

bool has_function(int version, const char *name) {
  for (size_t i = 0; i < MP_COUNT(releases); i++) {
    if (releases[i].version <= version) continue;
    for (size_t at = 0; at < MOST_NEW_FUNCTIONS && releases[i].functions[at]; at++) {
      if (!strcmp(releases[i].functions[at], name)) return false;
    }
  }
  return true;
}

/* HOST is in cuda.h from 12.2, but until 13.0 cuMemCreate is documented to refuse it. */
bool has_host_location(int version, int type) {
  if (type == MP_CU_MEM_LOCATION_TYPE_HOST_NUMA) return version >= 12020;
  return type == MP_CU_MEM_LOCATION_TYPE_HOST && version >= 13000;
}
