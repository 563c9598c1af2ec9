/* Runs a tuned model from C. Each input is read from a file of raw values, as NumPy's tofile writes.
 *
 *     cc examples/run_model.c -I runtime/tunefleet_runtime/include -ldl -o run_model
 *     ./run_model tuned input_ids=ids.bin attention_mask=mask.bin
 */
#include <tunefleet.h>

static int64_t element_count(const tunefleet_tensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
  return count;
}

/* Types are named as in NumPy, so all but bool end in their number of bits. */
static size_t byte_count(const tunefleet_tensor *tensor) {
  const char *bits = strpbrk(tensor->dtype, "0123456789");
  return element_count(tensor) * (bits ? atoi(bits) / 8 : 1);
}

static void *read_input(const tunefleet_tensor *input, char **arguments) {
  size_t length = strlen(input->name), size = byte_count(input);
  while (*arguments && (strncmp(*arguments, input->name, length) || (*arguments)[length] != '='))
    arguments++;
  FILE *file = *arguments ? fopen(*arguments + length + 1, "rb") : NULL;
  void *data = malloc(size + 1);
  if (!file || !data || fread(data, 1, size + 1, file) != size) {
    fprintf(stderr, "give %s=FILE, a file of %zu bytes of %s\n", input->name, size, input->dtype);
    exit(2);
  }
  fclose(file);
  return data;
}

static void print_output(const tunefleet_tensor *output) {
  printf("%s, %lld of %s:", output->name, (long long)element_count(output), output->dtype);
  for (int64_t n = 0; n < element_count(output) && n < 8; n++)
    if (!strcmp(output->dtype, "float32")) printf(" %.7g", ((const float *)output->data)[n]);
  printf("\n");
}

int main(int count, char **arguments) {
  tunefleet_error error;
  tunefleet_session *session = tunefleet_open(count > 1 ? arguments[1] : ".", 0, &error);
  if (!session) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  const tunefleet_tensors *wanted = tunefleet_inputs(session);
  tunefleet_tensor *inputs = (tunefleet_tensor *)calloc(wanted->count + 1, sizeof *inputs);
  for (int n = 0; n < wanted->count; n++) {
    inputs[n] = wanted->items[n];
    inputs[n].data = read_input(&inputs[n], arguments + 1);
  }

  const tunefleet_tensors *outputs = tunefleet_run(session, inputs, wanted->count, &error);
  if (!outputs) fprintf(stderr, "%s\n", error.message);
  for (int n = 0; outputs && n < outputs->count; n++) print_output(&outputs->items[n]);

  for (int n = 0; n < wanted->count; n++) free((void *)inputs[n].data);
  free(inputs);
  tunefleet_release(session, outputs);
  tunefleet_close(session);
  return outputs ? 0 : 1;
}
