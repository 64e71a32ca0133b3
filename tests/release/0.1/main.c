/* Runs a library from `tuner build`, with one set of constants, one input and one output.
 *
 *     example [CONSTANTS INPUT OUTPUT]
 *
 * The files hold raw float32. Without them, the constants and the input are all ones.
 */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

#ifdef NET_WEIGHTS_ELEMENTS /* a model's, which `tuner build` wrote to net.weights */
#define CONSTANT_ELEMENTS NET_WEIGHTS_ELEMENTS
#else
#define CONSTANT_ELEMENTS NET_CONSTANT0_ELEMENTS
#endif

static void require(int condition, const char *problem) {
  if (!condition) {
    fprintf(stderr, "error: %s\n", problem);
    exit(1);
  }
}

static float *load(const char *path, size_t elements) {
  float *values = malloc(elements * sizeof *values);
  require(values != NULL, "out of memory");
  for (size_t i = 0; i < elements; i++) values[i] = 1;
  if (path) {
    FILE *file = fopen(path, "rb");
    require(file && fread(values, sizeof *values, elements, file) == elements, "cannot read a file");
    fclose(file);
  }
  return values;
}

int main(int count, char **words) {
  require(count == 1 || count == 4, "give no files, or CONSTANTS INPUT OUTPUT");
  require(net_supported(), "this CPU lacks the library's instructions");
  float *constants = load(count > 1 ? words[1] : NULL, CONSTANT_ELEMENTS);
  float *input = load(count > 1 ? words[2] : NULL, NET_INPUT0_ELEMENTS);
  float *output = load(NULL, NET_OUTPUT0_ELEMENTS);

  void *packed = aligned_alloc(NET_ALIGNMENT, NET_PACKED_BYTES);
  void *workspace = aligned_alloc(NET_ALIGNMENT, NET_WORKSPACE_BYTES);
  require(net_pack(constants, packed) == NET_OK, "cannot pack the constants");
  free(constants);
  require(net_run(packed, workspace, input, output) == NET_OK, "cannot run");

  printf("the output starts with %g\n", output[0]);
  if (count > 1) {
    FILE *file = fopen(words[3], "wb");
    size_t elements = NET_OUTPUT0_ELEMENTS;
    require(file && fwrite(output, sizeof *output, elements, file) == elements, "cannot write");
    fclose(file);
  }
  return 0;
}
