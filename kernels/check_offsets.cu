// Stops the stream before any kernel can use group ends that are out of order.
#include "groups.cuh"

__global__ void __launch_bounds__(256) check_offsets(Groups groups, int length) {
  for (int group = threadIdx.x; group < groups.count; group += 256) groups.check(group, length);
}
