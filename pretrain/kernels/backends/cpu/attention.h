// Flash attention that visits only the keys which a block of queries can see.
// Scores are held as [keys, queries], one query to a lane, so that softmax needs no sums across lanes.
#pragma once
#include "tile.h"

constexpr long QUERY_VECTORS = 4, QUERIES = QUERY_VECTORS * LANES, KEYS = 96;
typedef Vec (*ByQuery)[QUERY_VECTORS];  // [anything, QUERIES], as vectors

// For the two operands of any product here, if they are to be paired.
static long room_needed(long padded) { return 2 * KEYS * max(KEYS, padded); }

// What decides which keys a query sees. A `span` of 0 was not given; ops/attention.py calls it `block`.
struct Mask {
    const Tensor& firsts;
    long offset, span;
};

// Up to QUERIES queries of one head, in rising order, and the keys [first, last] that each of them sees.
struct QueryBlock {
    long batch, head, count, lanes, size, value_size, padded, key_start, key_stop;
    bool adds;  // whether its queries are in other blocks too, and so add to their results
    int32_t query[QUERIES];
    const int32_t* coming = nullptr;  // the next QUERIES queries, where they may lie anywhere
    Ints first[QUERY_VECTORS], last[QUERY_VECTORS];
    Matrix keys, values;

    template <class Query, class First>
    QueryBlock(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask, long batch, long head, long left,
               Query query_at, First first_of)
        : batch(batch), head(head), adds(mask.span) {
        count = min(QUERIES, left), lanes = round_up(count, LANES);
        size = q.size[3], value_size = v.size[3], padded = round_up(size, LANES);
        for (long i = 0; i < QUERIES; i++) {
            query[i] = query_at(min(i, count - 1));
            long low = first_of(query[i]), high = min(query[i] + mask.offset, k.size[1] - 1);
            ((int32_t*)first)[i] = low, ((int32_t*)last)[i] = adds ? min(high, low + mask.span - 1) : high;
        }
        key_start = max(first[0][0], 0), key_stop = last[QUERY_VECTORS - 1][LANES - 1] + 1;
        long key_head = head / (q.size[2] / k.size[2]);
        keys = {&k.at(batch, 0, key_head), k.stride[1], 1, k.itemsize == 2};
        values = {&v.at(batch, 0, key_head), v.stride[1], 1, v.itemsize == 2};
    }

    INLINE Ints sees(int key, long vector) const { return (first[vector] <= key) & (key <= last[vector]); }

    // The rows of x that the next block of this head has, if they are consecutive.
    Ahead after(const Tensor& x) const {
        long next = query[count - 1] + 1;
        Matrix rows = {&x.at(batch, next, head), x.stride[1], 1, x.itemsize == 2};
        return {rows, adds ? 0 : min(QUERIES, x.size[1] - next), x.size[3]};
    }

    // Otherwise this asks for them, a vector of queries at a time, during the first keys.
    void fetch(const Tensor& x, long key, long vector) const {
        for (long i = 0; coming && key == key_start && i < LANES; i++) {
            const char* row = x.row(batch, coming[vector * LANES + i], head).data;
            for (long byte = 0; byte < x.size[3] * x.itemsize; byte += 64) __builtin_prefetch(row + byte, 0, 2);
        }
    }

    // This block of x, as fp32: `rows` [QUERIES, padded] and `columns` [size, QUERIES].
    void read(const Tensor& x, Matrix rows, Matrix columns) const {
        for (long i = 0; i < lanes; i++) {
            Row from = x.row(batch, query[i], head);
            float* to = rows.at(i, 0);
            each_vector(x.size[3], VECTOR_BODY { store(to + c, from.load(c, n)); });
        }
        copy_transposed(rows.data, padded, lanes, x.size[3], columns.data, QUERIES);
    }

    // The reverse, from `columns` by way of `rows`, with a scale for each query, and one for what it adds to.
    template <class Scale, class Kept>
    void write(const Tensor& x, Scale scale_of, Kept kept_of, Matrix rows, Matrix columns) const {
        long width = x.size[3];
        copy_transposed(columns.data, QUERIES, width, lanes, rows.data, padded);
        for (long i = 0; i < count; i++) {
            Row to = x.row(batch, query[i], head);
            const float *from = rows.at(i, 0), scale = scale_of(i), kept = kept_of(i);
            each_vector(width, VECTOR_BODY {
                Vec own = scale * load(from + c, n);
                to.store(c, n, adds ? own + kept * to.load(c, n) : own);
            });
        }
    }
};

// body(block) for the queries [start, stop) of one head. With a `span`, a block's queries are those that chose
// the same keys, which a counting sort brings together. No other keys are read.
template <class Body>
void each_block(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask, long batch, long head, long start,
                long stop, Body body) {
    const Tensor& firsts = mask.firsts;
    if (!mask.span) {
        auto first_of = [&](long query) { return firsts ? firsts.at<int32_t>(batch, query) : 0; };
        for (long at = start; at < stop; at += QUERIES)
            body(QueryBlock(q, k, v, mask, batch, head, stop - at, [&](long i) { return at + i; }, first_of));
        return;
    }
    long keys = k.size[1], choices = firsts.size[2], *edges = allocate<long>(keys + 1);
    int32_t* sorted = allocate<int32_t>((stop - start) * choices);
    auto each_choice = [&](auto use) {
        for (long query = stop - 1; query >= start; query--)
            for (long choice = 0; choice < choices; choice++)
                if (long key = (&firsts.at<int32_t>(batch, head, choice))[query]; key < keys) use(query, key);
    };
    __builtin_memset(edges, 0, (keys + 1) * sizeof(long));
    each_choice([&](long, long key) { edges[key]++; });
    for (long key = 0; key < keys; key++) edges[key + 1] += edges[key];
    each_choice([&](long query, long key) { sorted[--edges[key]] = query; });
    for (long key = 0; key < keys; key++)
        for (long at = edges[key]; at < edges[key + 1]; at += QUERIES) {
            QueryBlock block(q, k, v, mask, batch, head, edges[key + 1] - at, [&](long i) { return sorted[at + i]; },
                             [&](long) { return key; });
            if (at + 2 * QUERIES <= edges[keys]) block.coming = sorted + at + block.count;
            body(block);
        }
    free(edges), free(sorted);
}

// A `scale` or `cap` of 0 was not given.
INLINE float scale_for(double scale, long size) { return scale ? scale : 1 / __builtin_sqrtf(size); }

static void attend(const QueryBlock& block, const Tensor& out, const Tensor& lse, const Tensor& q, float scale,
                   float cap) {
    long size = block.size;
    Space space = {scratch((3 * block.padded + KEYS) * QUERIES + room_needed(block.padded))};
    Matrix rows = space.take(QUERIES, block.padded), queries = space.take(size, QUERIES);
    Matrix sums = space.zeros(size, QUERIES), scores = space.take(KEYS, QUERIES);
    Ahead next[] = {block.after(q), block.after(out)};
    Multiply multiply = {block.keys.bf16 ? space.next : nullptr, next, 2};
    ByQuery score = (ByQuery)scores.data, sum = (ByQuery)sums.data;
    // The softmax goes on from the log-sum-exp so far, which at first is the sink or -inf.
    Vec before[QUERY_VECTORS], largest[QUERY_VECTORS], total[QUERY_VECTORS];
    for (long i = 0; i < QUERIES; i++) ((float*)before)[i] = lse.at(block.batch, block.head, block.query[i]);
    for (long u = 0; u < QUERY_VECTORS; u++)
        largest[u] = larger(splat(-__FLT_MAX__), before[u]), total[u] = before[u] == -INF ? Vec{} : splat(1);
    block.read(q, rows, queries);
    for (long key = block.key_start; key < block.key_stop; key += KEYS) {
        long keys = min(KEYS, block.key_stop - key);
        multiply(scores, block.keys.from(key, 0), queries, keys, block.lanes, size, {}, scale);
        for (long u = 0; u < block.lanes / LANES; u++) {
            Vec top = largest[u], added = {};
            block.fetch(q, key, u), block.fetch(out, key, u);
            if (cap)
                for (long j = 0; j < keys; j++) score[j][u] = cap * hyperbolic_tangent(score[j][u] * (1 / cap));
            for (long j = 0; j < keys; j++)
                top = larger(top, score[j][u] = block.sees(key + j, u) ? score[j][u] : splat(-INF));
            each_exponential(keys, BODY(long j) { return score[j][u] - top; },
                             BODY(long j, Vec power) { added += score[j][u] = power; });
            Vec fade = exponential(largest[u] - top);
            for (long d = 0; d < block.value_size; d++) sum[d][u] *= fade;
            total[u] = total[u] * fade + added, largest[u] = top;
        }
        multiply(sums, block.values.from(key, 0).transposed(), scores, block.value_size, block.lanes, keys, sums);
    }
    Vec scales[QUERY_VECTORS], kept[QUERY_VECTORS];
    for (long u = 0; u < QUERY_VECTORS; u++) {
        scales[u] = total[u] == 0.f ? Vec{} : 1.f / total[u];
        kept[u] = exponential(before[u] - largest[u]) * scales[u];
    }
    block.write(out, [&](long i) { return ((float*)scales)[i]; }, [&](long i) { return ((float*)kept)[i]; }, rows, sums);
    const float *totals = (float*)total, *tops = (float*)largest;
    for (long i = 0; i < block.count; i++)
        lse.at(block.batch, block.head, block.query[i]) = tops[i] + __builtin_logf(totals[i]);
}

// Writes the block's grad_q, and adds to its head's grad_keys and grad_values.
// `means` keeps each query's grad · out for its later blocks, and is NaN until then.
static void attend_backward(const QueryBlock& block, const Tensor& grad_q, Matrix grad_keys,
                            Matrix grad_values, const Tensor& grad, const Tensor& q, const Tensor& out,
                            const Tensor& lse, float* means, Space space, float scale, float cap) {
    long size = block.size, padded = block.padded;
    Matrix q_rows = space.take(QUERIES, padded), q_columns = space.take(size, QUERIES);
    Matrix grad_rows = space.take(QUERIES, padded), grad_columns = space.take(size, QUERIES);
    Matrix sums = space.zeros(size, QUERIES), scores = space.take(KEYS, QUERIES),
           slopes = space.take(KEYS, QUERIES);
    Ahead next[] = {block.after(q), block.after(grad), block.after(out), block.after(grad_q)};
    Multiply multiply = {block.keys.bf16 ? space.next : nullptr, next, 4};
    ByQuery score = (ByQuery)scores.data, slope = (ByQuery)slopes.data;
    block.read(q, q_rows, q_columns);
    block.read(grad, grad_rows, grad_columns);
    Vec normaliser[QUERY_VECTORS] = {}, mean_slope[QUERY_VECTORS] = {};
    for (long i = 0; i < block.count; i++) {
        Row result = out.row(block.batch, block.query[i], block.head);
        float& mean = means[block.query[i]];
        if (mean != mean) {
            Vec dot = {};
            each_vector(block.value_size, VECTOR_BODY { dot += result.load(c, n) * load(grad_rows.at(i, c)); });
            mean = sum(dot);
        }
        ((float*)mean_slope)[i] = mean;
        ((float*)normaliser)[i] = lse.at(block.batch, block.head, block.query[i]);
    }
    for (long key = block.key_start; key < block.key_stop; key += KEYS) {
        long keys = min(KEYS, block.key_stop - key);
        multiply(scores, block.keys.from(key, 0), q_columns, keys, block.lanes, size, {}, scale);
        multiply(slopes, block.values.from(key, 0), grad_columns, keys, block.lanes, block.value_size, {});
        for (long u = 0; u < block.lanes / LANES; u++) {
            block.fetch(q, key, u), block.fetch(grad, key, u), block.fetch(grad_q, key, u);
            if (cap) {
                for (long j = 0; j < keys; j++) {
                    Vec bent = hyperbolic_tangent(score[j][u] * (1 / cap));
                    score[j][u] = block.sees(key + j, u) ? exponential(cap * bent - normaliser[u]) : Vec{};
                    slope[j][u] = score[j][u] * (slope[j][u] - mean_slope[u]) * (1.f - bent * bent);
                }
                continue;
            }
            auto argument = BODY(long j) { return score[j][u] - normaliser[u]; };
            each_exponential(keys, argument, BODY(long j, Vec power) {
                score[j][u] = block.sees(key + j, u) ? power : Vec{};
                slope[j][u] = score[j][u] * (slope[j][u] - mean_slope[u]);
            });
        }
        Matrix to_values = grad_values.from(key, 0), to_keys = grad_keys.from(key, 0);
        multiply(to_values, scores, grad_rows, keys, round_up(block.value_size, LANES), block.count, to_values);
        multiply(to_keys, slopes, q_rows, keys, padded, block.count, to_keys, scale);
        multiply(sums, block.keys.from(key, 0).transposed(), slopes, size, block.lanes, keys, sums);
    }
    block.write(grad_q, [&](long) { return scale; }, [](long) { return 1.f; }, q_rows, sums);
}

extern "C" void attention_forward(const Tensor& out, const Tensor& lse, const Tensor& q, const Tensor& k,
                                  const Tensor& v, const Tensor& first, long offset, double scale, double cap,
                                  long span) {
    long heads = q.size[2], queries = q.size[1];
    // The more queries a task has, the more of them chose the same keys.
    long step = span ? max(queries / ceil_div(thread_count(), max(q.size[0] * heads, 1)), QUERIES) : QUERIES;
    long parts = ceil_div(queries, step);
    parallel(q.size[0] * heads * parts, [&](long task) {
        long batch = task / parts / heads, head = task / parts % heads, start = task % parts * step;
        each_block(q, k, v, {first, offset, span}, batch, head, start, min(start + step, queries),
                   [&](const QueryBlock& block) { attend(block, out, lse, q, scale_for(scale, q.size[3]), cap); });
    });
}

// A task sums its query heads into one head of grad_k and grad_v. Those have k's heads, or else q's.
extern "C" void attention_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v,
                                   const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                                   const Tensor& out, const Tensor& lse, const Tensor& first, long offset,
                                   double scale, double cap, long span) {
    long heads = q.size[2], size = q.size[3], padded = round_up(size, LANES), keys = k.size[1],
         parts = grad_k.size[2];
    parallel(q.size[0] * parts, [&](long task) {
        long batch = task / parts, part = task % parts;
        long queries = round_up(q.size[1], QUERIES);
        Space space = {scratch(queries + 2 * keys * padded + (5 * padded + 2 * KEYS) * QUERIES + room_needed(padded))};
        Matrix grad_keys = space.zeros(keys, padded), grad_values = space.zeros(keys, padded);
        float* means = space.take(1, queries).data;
        for (long head = part * heads / parts; head < (part + 1) * heads / parts; head++) {
            __builtin_memset(means, 0xFF, 4 * queries);
            each_block(q, k, v, {first, offset, span}, batch, head, 0, q.size[1], [&](const QueryBlock& block) {
                attend_backward(block, grad_q, grad_keys, grad_values, grad, q, out, lse, means, space,
                                scale_for(scale, size), cap);
            });
        }
        for (long key = 0; key < keys; key++) {
            Row to_key = grad_k.row(batch, key, part), to_value = grad_v.row(batch, key, part);
            each_vector(size, VECTOR_BODY { to_key.store(c, n, load(grad_keys.at(key, c))); });
            each_vector(v.size[3], VECTOR_BODY { to_value.store(c, n, load(grad_values.at(key, c))); });
        }
    });
}
