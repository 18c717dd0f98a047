/* Copies of one stream of the decoder in test_streams.py go on in threads, and must agree. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

enum { THREADS = 2, ROWS = 40, WIDTH = 24, ROW = 2 * WIDTH };
static float x[ROWS * ROW];

typedef struct {
    net_stream *stream;
    float y[ROW];
} Talk;

static int step(Talk *talk, int64_t rows, int64_t pick) {
    net_inputs in = {{x, {1, 2, rows, WIDTH}}, {&pick}};
    net_outputs out;
    if (net_stream_run(talk->stream, &in, &out)) return -1;
    memcpy(talk->y, out.y.data, sizeof talk->y);
    net_free_outputs(&out);
    return 0;
}

static void *go_on(void *argument) {
    Talk *talk = argument;
    for (int i = 0; i < 6; i++) assert(!step(talk, i % 4 ? ROWS : 1, 0));
    assert(step(talk, 1, 5) && *net_last_error());
    int64_t shape[4];
    float *keys = net_stream_get(talk->stream, net_state_past_k, shape, 4);
    assert(keys && shape[2] == net_stream_length(talk->stream));
    assert(!net_stream_set(talk->stream, net_state_past_v, keys, shape, 4));
    net_free_state(keys);
    assert(!net_stream_truncate(talk->stream, 100) && !step(talk, 1, 0));
    return NULL;
}

int main(void) {
    for (int k = 0; k < ROWS * ROW; k++) x[k] = (float)(k % 13 - 6) / 8;
    net_model *model = net_create("net.weights", 2);
    Talk first = {net_stream_create(model), {0}}, talks[THREADS];
    net_stream_free(net_stream_copy(first.stream));
    assert(!step(&first, ROWS, 0));

    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        talks[i].stream = net_stream_copy(first.stream);
        pthread_create(threads + i, NULL, go_on, talks + i);
    }
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    assert(net_stream_length(first.stream) == ROWS);
    go_on(&first);
    for (int i = 0; i < THREADS; i++) {
        assert(!memcmp(talks[i].y, first.y, sizeof first.y));
        net_stream_free(talks[i].stream);
    }

    assert(!net_stream_create(NULL) && !net_stream_copy(NULL) && net_stream_run(NULL, NULL, NULL));
    net_stream_free(NULL);
    net_stream_free(first.stream);
    net_free(model);
}
