// One step of heat diffusion on a grid whose edges reflect. Each thread computes ROWS cells.
__global__ void diffuse(float *y, const float *x, int height, int width, float rate) {
  const int j = blockIdx.x * BLOCK_X + threadIdx.x;
  const int first = (blockIdx.y * BLOCK_Y + threadIdx.y) * ROWS;
  if (j >= width || first >= height) return;
  float above = x[max(first - 1, 0) * width + j], here = x[first * width + j];
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const int i = first + row;
    if (i >= height) return;
    const float below = x[min(i + 1, height - 1) * width + j];
    const float beside = x[i * width + max(j - 1, 0)] + x[i * width + min(j + 1, width - 1)];
    y[i * width + j] = here + rate * (above + below + beside - 4 * here);
    above = here, here = below;
  }
}
