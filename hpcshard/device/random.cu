// Random values that are a function of the seed and the global index, as in compute/random.py.
// Define AXES and KIND first.

struct Request {
  char* at;
  u64 count;
  u64 first;  // the global index of the box's first value
  u64 extent[AXES];
  u64 index_step[AXES];
  i64 step[AXES];  // bytes
  u64 keys[2][2];  // of the uniform values, or of the radius and the angle
  Float8Tables float8;
  u32 axes;
  u32 bits;  // of a uniform value; 0 asks for a normal one
};

__device__ double uniform(u64 index, const u64* keys, u32 bits) {
  u64 state = index * 0x9E3779B97F4A7C15ull;
  for (int k = 0; k < 2; k++) {
    state += keys[k];
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9ull;
    state = (state ^ state >> 27) * 0x94D049BB133111EBull;
    state ^= state >> 31;
  }
  return double(state >> (64 - bits)) * bits_as<double>(u64(1023 - bits) << 52);
}

// Rounding to an odd float leaves the next rounding, to a narrow type, as if it were the only one.
__device__ float round_to_odd(double value) {
  const float nearest = value;
  if (nearest == value) return nearest;
  const bool went_outward = (nearest > value) == (value > 0);
  return bits_as<float>((bits_as<u32>(nearest) - went_outward) | 1);
}

extern "C" __global__ void random_values(const __grid_constant__ Request request) {
  typedef KIND::Stored Stored;
  u64 rest = u64(blockIdx.x) * THREADS + threadIdx.x, index = request.first;
  if (rest >= request.count) return;
  char* at = request.at;
  for (int axis = request.axes - 1; axis >= 0; axis--) {
    const u64 place = axis ? rest % request.extent[axis] : rest;
    if (axis) rest /= request.extent[axis];
    index += place * request.index_step[axis];
    at += i64(place) * request.step[axis];
  }
  double value;
  if (request.bits) {
    value = uniform(index, request.keys[0], request.bits);
  } else {
    const double radius = sqrt(-2 * log(1 - uniform(index, request.keys[0], 53)));
    value = radius * cos(6.283185307179586 * uniform(index, request.keys[1], 53));
  }
  if constexpr (sizeof(Stored) < 4)
    *(Stored*)at = KIND::narrow(round_to_odd(value), request.float8);
  else
    *(Stored*)at = value;
}
