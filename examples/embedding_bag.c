/* Runs an exported kernel from C, and checks it against a loop.
 *
 *   tiletune export --shipped --gpu H100 --out tuned.h
 *   cc examples/embedding_bag.c tuned.c -I. -I/usr/local/cuda/include -lcuda -o main && ./main
 */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "tuned.h"

/* The schedule was tuned for this shape. The numbers of rows, indices and bags may differ from it. */
#define embedding_bag tuned_embedding_bag_bags_16384_length_32_dim_128_rows_4000000
#define embedding_bag_scratch_bytes tuned_embedding_bag_bags_16384_length_32_dim_128_rows_4000000_scratch_bytes

enum { ROWS = 5000, DIM = 128, BAGS = 1000, LONGEST = 64 };

static float weight[ROWS][DIM], result[BAGS][DIM];
static int64_t indices[BAGS * LONGEST], offsets[BAGS + 1];

static void check(int status) {
    if (status) {
        fprintf(stderr, "CUDA error %d\n", status);
        exit(1);
    }
}

static void *on_device(const void *host, size_t bytes) {
    CUdeviceptr pointer = 0;
    if (bytes) check(cuMemAlloc(&pointer, bytes));
    if (host) check(cuMemcpyHtoD(pointer, host, bytes));
    return (void *)pointer;
}

int main(void) {
    for (int row = 0; row < ROWS; row++)
        for (int d = 0; d < DIM; d++) weight[row][d] = rand() % 100; /* whole numbers add up exactly */
    for (int bag = 0; bag < BAGS; bag++) offsets[bag + 1] = offsets[bag] + rand() % LONGEST;
    int64_t count = offsets[BAGS];
    for (int64_t i = 0; i < count; i++) indices[i] = rand() % ROWS;

    CUcontext context;
    check(tuned_load());
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    void *out = on_device(NULL, sizeof result);
    void *scratch = on_device(NULL, embedding_bag_scratch_bytes(ROWS, count, BAGS));
    check(embedding_bag(on_device(weight, sizeof weight), on_device(indices, sizeof indices),
                        on_device(offsets, sizeof offsets), ROWS, count, BAGS, out, scratch, NULL));
    check(cuMemcpyDtoH(result, (CUdeviceptr)out, sizeof result));
    tuned_unload();

    int wrong = 0;
    for (int bag = 0; bag < BAGS; bag++)
        for (int d = 0; d < DIM; d++) {
            float sum = 0;
            for (int64_t i = offsets[bag]; i < offsets[bag + 1]; i++) sum += weight[indices[i]][d];
            wrong += sum != result[bag][d];
        }
    printf("%d of %d elements differ\n", wrong, BAGS * DIM);
    return wrong != 0;
}
