// One step of decoding for a Llama-like model on a CPU: what step.py's FusedStep does, in one call. See cpu_step.py.
//
// Weights and caches are `element`s, which are bfloat16 if BFLOAT16 is 1 and else float. Sums are floats, and are
// rounded where the model's own pass rounds. Every width is a multiple of 32. A row's result depends neither on the
// other rows nor on the number of threads.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define TILE_ROWS (LANES == 8 ? 3 : 4) // times four outputs, their sums fill the registers
#define BLOCK 32                       // outputs that a thread takes at a time
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t four_places __attribute__((vector_size(16)));

// Arithmetic on elements

#if BFLOAT16
#include <immintrin.h>
typedef uint16_t element;
#define CHUNK 32 // elements that add_products takes

INLINE floats add_products(floats sums, const element *a, const element *b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_loadu_si512(a), (__m512bh)_mm512_loadu_si512(b));
}
INLINE floats widened(__m256i narrow) { return (floats)((bits)_mm512_cvtepu16_epi32(narrow) << 16); }
INLINE floats load(const element *from) { return widened(_mm256_loadu_si256((const __m256i *)from)); }
INLINE void store(element *to, floats x) { _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(x)); }
INLINE floats rounded(floats x) { return widened((__m256i)_mm512_cvtneps_pbh(x)); }
#else
typedef float element;
#define CHUNK LANES

INLINE floats load(const element *from) { return *(const floats *)from; }
INLINE floats add_products(floats sums, const element *a, const element *b) { return sums + load(a) * load(b); }
INLINE void store(element *to, floats x) { *(floats *)to = x; }
INLINE floats rounded(floats x) { return x; }
#endif

#define AT(pointer) (*(floats *)(pointer))
#define EACH_VECTOR(index, size) for (int64_t index = 0; index < (size); index += LANES)

// The sum of the lanes of each of four vectors.
INLINE four totals(const floats x[4]) {
    four folded[4];
    for (int i = 0; i < 4; i++) {
        union { floats whole; four parts[LANES / 4]; } own = {x[i]};
        folded[i] = own.parts[0];
        for (int part = 1; part < LANES / 4; part++) folded[i] += own.parts[part];
    }
    four_places even = {0, 2, 4, 6}, odd = {1, 3, 5, 7};
    four left = __builtin_shuffle(folded[0], folded[1], even) + __builtin_shuffle(folded[0], folded[1], odd);
    four right = __builtin_shuffle(folded[2], folded[3], even) + __builtin_shuffle(folded[2], folded[3], odd);
    return __builtin_shuffle(left, right, even) + __builtin_shuffle(left, right, odd);
}

INLINE float total(floats x) { return totals((floats[4]){x})[0]; }

// exp(x) = 2^n exp(r), with the Taylor series for |r| <= ln(2) / 2. Beyond +-87 it is that of +-87.
INLINE floats exponential(floats x) {
    bits is_beyond = (bits)(x * x > 87.f * 87.f), limit = ((bits)x & 0x80000000) | (bits)((floats){} + 87.f);
    x = (floats)((is_beyond & limit) | (~is_beyond & (bits)x));
    floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f; // the addition rounds to a whole number
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = (floats){} + 1;
    for (int term = 7; term > 0; term--) series = 1 + series * r * (1.f / term);
    return series * (floats)(((bits)shifted + 127) << 23);
}

// Products

INLINE void dot_tile(int rows, const element *x, const element *const matrix[4], int64_t width, float *out, int64_t stride) {
    floats sums[TILE_ROWS][4] = {};
    for (int64_t k = 0; k < width; k += CHUNK)
        for (int i = 0; i < 4; i++) {
            __builtin_prefetch(matrix[i] + k + 8 * width); // the step is bound by memory
            for (int row = 0; row < rows; row++) sums[row][i] = add_products(sums[row][i], x + row * width + k, matrix[i] + k);
        }
    for (int row = 0; row < rows; row++) *(four *)(out + row * stride) = totals(sums[row]);
}

// out[row, i] = x[row] . matrix[i], for i < count. Up to three more places of each row of `out` are overwritten.
static void dots(const element *x, int64_t rows, const element *matrix, int64_t count, int64_t width, float *out, int64_t stride) {
    for (int64_t first = 0; first < count; first += 4) {
        const element *tile[4];
        for (int i = 0; i < 4; i++) tile[i] = matrix + (first + i < count ? first + i : first) * width;
        int64_t row = 0;
        for (; row + TILE_ROWS <= rows; row += TILE_ROWS) dot_tile(TILE_ROWS, x + row * width, tile, width, out + row * stride + first, stride);
        for (; row + 2 <= rows; row += 2) dot_tile(2, x + row * width, tile, width, out + row * stride + first, stride);
        for (; row < rows; row++) dot_tile(1, x + row * width, tile, width, out + row * stride + first, stride);
    }
}

// Adds to `sums` the first BLOCK columns of each row i < count of the matrix, times weights[i].
INLINE void add_weighted(floats sums[BLOCK / LANES], const float *weights, const element *matrix, int64_t count, int64_t stride) {
    for (int64_t i = 0; i < count; i++) EACH_VECTOR(k, BLOCK) sums[k / LANES] += weights[i] * load(matrix + i * stride + k);
}

typedef struct {
    int64_t inputs, outputs, rank; // the rank is 0 without LoRA, and else padded to a multiple of 16
    const element *weight;         // [outputs, inputs]
    const element *bias;           // [outputs], or null
    const element *down, *up;      // [rank, inputs] and [rank, outputs]
    double scale;
} Linear;

// Writes the layers' outputs side by side in `out` [rows, stride]. All threads call it together.
static void project(const Linear *layers, int count, const element *x, int64_t rows, float *narrow, float *out, int64_t stride) {
    int64_t ranks = 0, rank = 0;
    for (const Linear *own = layers; own < layers + count; own++) ranks += own->rank;
    for (const Linear *own = layers; own < layers + count; rank += own++->rank) {
#pragma omp for schedule(static) nowait
        for (int64_t first = 0; first < own->rank; first += 4) dots(x, rows, own->down + first * own->inputs, 4, own->inputs, narrow + rank + first, ranks);
    }
#pragma omp barrier
#pragma omp for schedule(static)
    for (int64_t k = 0; k < rows * ranks; k += LANES) AT(narrow + k) = rounded(AT(narrow + k));
    for (const Linear *own = layers; own < layers + count; narrow += own->rank, out += own++->outputs) {
#pragma omp for schedule(static) nowait
        for (int64_t first = 0; first < own->outputs; first += BLOCK) {
            for (int64_t i = 0; i < own->rank; i++) __builtin_prefetch(own->up + i * own->outputs + first);
            dots(x, rows, own->weight + first * own->inputs, BLOCK, own->inputs, out + first, stride);
            for (int64_t row = 0; row < rows; row++) {
                floats update[BLOCK / LANES] = {};
                if (own->rank) add_weighted(update, narrow + row * ranks, own->up + first, own->rank, own->outputs);
                float *block = out + row * stride + first;
                EACH_VECTOR(k, BLOCK) {
                    if (own->bias) AT(block + k) += load(own->bias + first + k);
                    AT(block + k) = rounded(rounded(AT(block + k)) + (float)own->scale * update[k / LANES]);
                }
            }
        }
    }
#pragma omp barrier
}

// The model

typedef struct {
    Linear query, key, value, out, gate, up, down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm; // [head size], or null
    double scale;
    int64_t window, prompt_tokens; // a token sees `window` tokens, counting itself
    const element *prompts;        // [2, prompts, key heads, prompt tokens, head size]
    element *answers;              // [2, rows, key heads, answer tokens, head size]
} Layer;

typedef struct {
    int64_t rows, prompts, answer_tokens, head_size;
    int64_t is_narrow; // whether the residual stream, the norms and the rotation are in elements too
    double epsilon;
    const int64_t *slots, *places; // [rows]: the prompt, and the new token's index in its answer
    const int64_t *lengths;        // [prompts]
    const float *cos, *sin;        // [rows, head size]
    float *hidden;                 // [rows, hidden], which is updated
    // Room for a layer's widest inputs and outputs and for LoRA's, and `scores_size` for each thread.
    element *inputs;
    float *outputs, *narrow, *scores;
    int64_t scores_size;
} Batch;

INLINE floats kept(const Batch *batch, floats x) { return batch->is_narrow ? rounded(x) : x; }

INLINE float inverse_rms(const Batch *batch, const float *x, int64_t size) {
    floats squares = {};
    EACH_VECTOR(k, size) squares += AT(x + k) * AT(x + k);
    return 1 / sqrtf(total(squares) / size + (float)batch->epsilon);
}

// Adds the latest outputs to the residual stream if `adds`, and makes it the next inputs if there is a `norm`.
static void residual(const Batch *batch, int64_t size, int adds, const float *norm) {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < batch->rows; row++) {
        float *hidden = batch->hidden + row * size;
        if (adds) EACH_VECTOR(k, size) AT(hidden + k) = kept(batch, AT(hidden + k) + AT(batch->outputs + row * size + k));
        float factor = inverse_rms(batch, hidden, size);
        if (norm) EACH_VECTOR(k, size) store(batch->inputs + row * size + k, kept(batch, AT(hidden + k) * factor) * AT(norm + k));
    }
}

// Norms one head if there is a `norm`, and gives it its rotary position.
static void rotate(const Batch *batch, int64_t row, float *head, const float *norm, element *to) {
    int64_t size = batch->head_size, half = size / 2;
    if (norm) {
        float factor = inverse_rms(batch, head, size);
        EACH_VECTOR(k, size) AT(head + k) = kept(batch, rounded(AT(head + k) * factor) * AT(norm + k));
    }
    const float *cos = batch->cos + row * size, *sin = batch->sin + row * size;
    EACH_VECTOR(k, size) {
        floats other = k < half ? -AT(head + k + half) : AT(head + k - half);
        store(to + k, kept(batch, AT(head + k) * AT(cos + k)) + kept(batch, other * AT(sin + k)));
    }
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// Stores one key head's new key and value, and attends with the query heads that share it.
static void attend(const Batch *batch, const Layer *layer, int64_t row, int64_t head) {
    int64_t size = batch->head_size, heads = layer->key.outputs / size, count = layer->query.outputs / layer->key.outputs;
    int64_t place = batch->places[row], slot = batch->slots[row], length = least(batch->lengths[slot], layer->prompt_tokens);
    int64_t of_answer = least(place + 1, layer->window), of_prompt = least(length, layer->window - of_answer), seen = of_prompt + of_answer;
    int64_t to_prompt_values = batch->prompts * heads * layer->prompt_tokens * size, to_answer_values = batch->rows * heads * batch->answer_tokens * size;
    const element *prompt = layer->prompts + ((slot * heads + head) * layer->prompt_tokens + length - of_prompt) * size;
    element *newest = layer->answers + ((row * heads + head) * batch->answer_tokens + place) * size, *answer = newest - (of_answer - 1) * size;

    float *projected = batch->outputs + row * (layer->query.outputs + 2 * layer->key.outputs), *key = projected + layer->query.outputs + head * size;
    element *queries = batch->inputs + row * layer->query.outputs + head * count * size; // the outputs take their place
    for (int64_t i = 0; i < count; i++) rotate(batch, row, projected + (head * count + i) * size, layer->query_norm, queries + i * size);
    rotate(batch, row, key, layer->key_norm, newest);
    EACH_VECTOR(k, size) store(newest + to_answer_values + k, AT(key + layer->key.outputs + k));

    float *scores = batch->scores + omp_get_thread_num() * batch->scores_size;
    int64_t stride = seen + BLOCK;
    dots(queries, count, prompt, of_prompt, size, scores, stride);
    dots(queries, count, answer, of_answer, size, scores + of_prompt, stride);
    for (int64_t i = 0; i < count; i++, scores += stride) {
        float highest = -INFINITY;
#pragma omp simd reduction(max : highest)
        for (int64_t k = 0; k < seen; k++) highest = scores[k] > highest ? scores[k] : highest;
        AT(scores + seen) = (floats){} - INFINITY;
        floats sum = {};
        EACH_VECTOR(k, seen) {
            floats weights = exponential((AT(scores + k) - highest) * (float)layer->scale);
            sum += weights, AT(scores + k) = rounded(weights);
        }
        for (int64_t first = 0; first < size; first += BLOCK) {
            floats output[BLOCK / LANES] = {};
            add_weighted(output, scores, prompt + to_prompt_values + first, of_prompt, size);
            add_weighted(output, scores + of_prompt, answer + to_answer_values + first, of_answer, size);
            EACH_VECTOR(k, BLOCK) store(queries + i * size + first + k, output[k / LANES] / total(sum));
        }
    }
}

static void run_layer(const Batch *batch, const Layer *layer, int is_first) {
    int64_t rows = batch->rows, size = layer->query.inputs, wide = layer->gate.outputs, heads = layer->key.outputs / batch->head_size;
    residual(batch, size, !is_first, layer->attention_norm);
    project(&layer->query, 3, batch->inputs, rows, batch->narrow, batch->outputs, layer->query.outputs + 2 * layer->key.outputs);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < rows * heads; task++) attend(batch, layer, task % rows, task / rows);
    project(&layer->out, 1, batch->inputs, rows, batch->narrow, batch->outputs, size);
    residual(batch, size, 1, layer->mlp_norm);
    project(&layer->gate, 2, batch->inputs, rows, batch->narrow, batch->outputs, 2 * wide);
#pragma omp for schedule(static) collapse(2)
    for (int64_t row = 0; row < rows; row++) EACH_VECTOR(k, wide) {
        floats gate = AT(batch->outputs + 2 * row * wide + k), up = AT(batch->outputs + (2 * row + 1) * wide + k);
        store(batch->inputs + row * wide + k, rounded(gate / (1 + exponential(-gate))) * up);
    }
    project(&layer->down, 1, batch->inputs, rows, batch->narrow, batch->outputs, size);
}

void run_layers(const Batch *batch, const Layer *layers, int count, int threads) {
#pragma omp parallel num_threads(threads)
    {
        for (int number = 0; number < count; number++) run_layer(batch, layers + number, number == 0);
        residual(batch, layers->query.inputs, 1, NULL);
    }
}

void run_linear(const Linear *layer, const element *x, float *out, int rows, int threads) {
#pragma omp parallel num_threads(threads)
    project(layer, 1, x, rows, NULL, out, layer->outputs);
}
