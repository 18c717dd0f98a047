/* names: a model that Onnxite compiled for Linux on x86_64.
 *
 * Link with -lnames; for the static library add -lm -pthread. example.c shows the calls.
 *
 * A tensor is dense and row-major; a scalar has no shape. An element type that C lacks is held as
 * its bits, one element to an integer. A dimension that has a name may differ from run to run, but
 * must be the same size wherever that name appears. */
#ifndef ONNXITE_names_H
#define ONNXITE_names_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct names_model names_model;

/* The caller sets every member, fixed dimensions too, and keeps the data, which a run only reads. */
typedef struct names_inputs {
    /* a: f32[n] */
    struct { const float *data; int64_t shape[1]; } a;
    /* b: f32[n] */
    struct { const float *data; int64_t shape[1]; } b;
} names_inputs;

/* A run allocates these. They outlive later runs, and the model. */
typedef struct names_outputs {
    /* y: f32[2*n] */
    struct { float *data; int64_t shape[1]; } y;
} names_outputs;

/* Map the weights, which are the file names.weights. A run uses up to `threads` threads; 0 means
 * one for each CPU that the process may use. Returns NULL if the file is not this library's, or if
 * the CPU cannot run the code. */
names_model *names_create(const char *weights_path, int threads);

/* Returns 0 and overwrites `outputs`; or else returns -1 and zeroes `outputs`, and the model stays
 * usable. Any number of threads may run one model at once. */
int names_run(names_model *model, const names_inputs *inputs, names_outputs *outputs);

/* Free the data of all outputs, and zero the struct. */
void names_free_outputs(names_outputs *outputs);

/* Free a model that no thread is running. NULL is allowed. */
void names_free(names_model *model);

/* Why this thread's latest failed call failed. The text lasts until its next one. */
const char *names_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
