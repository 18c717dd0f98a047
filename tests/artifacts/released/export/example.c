/* Runs names once, on zeros. Change the sizes and the data to suit your model.
 *
 *     cc example.c libnames.a -lm -pthread -o example
 *     ./example [names.weights [SIZE]]
 *
 * SIZE is for the dimensions that the model leaves open, other than the batch.
 */
#include <stdio.h>
#include <stdlib.h>

#include "names.h"

static size_t count(const int64_t *shape, int rank) {
    size_t elements = 1;
    for (int axis = 0; axis < rank; axis++) elements *= (size_t)shape[axis];
    return elements;
}

static void show(const char *label, const int64_t *shape, int rank, double first) {
    printf("%s: [", label);
    for (int axis = 0; axis < rank; axis++) printf(axis ? ", %lld" : "%lld", (long long)shape[axis]);
    printf(count(shape, rank) ? "], starting with %g\n" : "]\n", first);
}

int main(int argc, char **argv) {
    names_model *model = names_create(argc > 1 ? argv[1] : "names.weights", 0);
    if (!model) {
        fprintf(stderr, "%s\n", names_last_error());
        return 1;
    }

    names_inputs in = {0};
    const int64_t n_n = argc > 2 ? atoll(argv[2]) : 256;
    in.a.shape[0] = n_n;
    in.a.data = calloc(count(in.a.shape, 1), sizeof(float));
    in.b.shape[0] = n_n;
    in.b.data = calloc(count(in.b.shape, 1), sizeof(float));

    names_outputs out;
    int failed = names_run(model, &in, &out);
    if (failed) {
        fprintf(stderr, "%s\n", names_last_error());
    } else {
        show("y", out.y.shape, 1, count(out.y.shape, 1) ? out.y.data[0] : 0);
        names_free_outputs(&out);
    }

    free((void *)in.a.data);
    free((void *)in.b.data);
    names_free(model);
    return failed ? 1 : 0;
}
