// The recurrent layers' kernels: the recurrence, the short convolution and the gated norm.
//
// A head's state fits in a core's cache. A token at a time, the recurrence then takes fewer multiplications
// than its chunked form, and a decay for each feature costs nothing more.
#pragma once
#include "rows.h"
#include "tile.h"

// The recurrence

constexpr long STRIP = 2 * LANES;  // a state lies in strips of so many columns: [strips, key_dim, STRIP]
constexpr long REPLAYED = 16;      // backward keeps the state of one token in so many, and replays the others

// A state that only decays passes through the subnormal numbers, on which some processors are very slow.
struct WithoutSubnormals {
#if defined(__SSE__)
    unsigned before = __builtin_ia32_stmxcsr();
    WithoutSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~WithoutSubnormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

INLINE float dot(const float* a, const float* b, long width) {
    Vec total = {};
    for (long c = 0; c < width; c += LANES) total += load(a + c) * load(b + c);
    return sum(total);
}

// One token of one head, in fp32 and padded with zeros. It writes k uᵀ, where u = β error.
struct Token {
    float *q, *k, *decay, *error, *u;
    float beta, q_scale, k_scale;
};

struct Head {
    const Tensor &q, &k, &v, &log_decay, &beta, &resets;
    bool delta;
    long row, head;
    long key_head = head / (v.size[2] / q.size[2]), length = q.size[1], key_dim = q.size[3], value_dim = v.size[3];
    long keys = round_up(key_dim, LANES), values = round_up(value_dim, STRIP);  // with their padding
    long state_size = key_dim * values, token_size = 3 * keys + 2 * values;

    Token blank_token(Space& space) const {
        auto zeros = [&](long size) { return space.zeros(1, size).data; };
        return {zeros(keys), zeros(keys), zeros(keys), zeros(values), zeros(values)};
    }

    INLINE void copy(float* to, Row from, long width) const {
        each_vector(width, VECTOR_BODY { store(to + c, from.load(c, n)); });
    }

    INLINE float normalise(float* x, float length) const {
        float scale = 1 / __builtin_sqrtf(dot(x, x, keys) + 1e-6f);
        for (long c = 0; c < keys; c += LANES) store(x + c, load(x + c) * (scale * length));
        return scale;
    }

    void read(Token& token, long t) const {
        copy(token.q, q.row(row, t, key_head), key_dim);
        copy(token.k, k.row(row, t, key_head), key_dim);
        copy(token.error, v.row(row, t, head), value_dim);
        token.beta = beta.at(row, t, head);
        if (delta) {
            token.q_scale = normalise(token.q, 1 / __builtin_sqrtf(key_dim));
            token.k_scale = normalise(token.k, 1);
        }
        const float* logs = &log_decay.at(row, t, head);
        bool forgets = resets && resets.at<bool>(row, t), by_feature = log_decay.size[3] > 1;
        Vec shared = forgets ? Vec{} : exponential(splat(logs[0]));
        each_vector(key_dim, VECTOR_BODY {
            store(token.decay + c, by_feature && !forgets ? exponential(load(logs + c, n)) : shared);
        });
    }

    // to = decay (from + a xᵀ). Then, for each of READS vectors, results[r] = toᵀ readers[r].
    template <bool DECAYS, int READS>
    void pass(float* to, const float* from, const float* decay, const float* a, const float* x,
              const float* first = nullptr, float* first_result = nullptr, const float* second = nullptr,
              float* second_result = nullptr) const {
        const long rows = key_dim;
        for (long c = 0; c < values; c += STRIP) {
            Vec added[2] = {load(x + c), load(x + c + LANES)}, one[2] = {}, other[2] = {};
            for (long i = 0; i < rows; i++, from += STRIP, to += STRIP) {
                float factor = a[i], kept = DECAYS ? decay[i] : 1;
                float by_first = READS > 0 ? first[i] : 0, by_second = READS > 1 ? second[i] : 0;
                UNROLL for (int half = 0; half < 2; half++) {
                    Vec state = load(from + half * LANES) + factor * added[half];
                    if (DECAYS) state *= kept;
                    store(to + half * LANES, state);
                    if (READS > 0) one[half] += by_first * state;
                    if (READS > 1) other[half] += by_second * state;
                }
            }
            UNROLL for (int half = 0; half < 2; half++) {
                if (READS > 0) store(first_result + c + half * LANES, one[half]);
                if (READS > 1) store(second_result + c + half * LANES, other[half]);
            }
        }
    }

    // A state here is that which a token finds: decayed, and without its own write, which the next pass adds.
    // With `out`, also the token's output. `recalled` is working space.
    void advance(float* to, const float* from, const Token& before, Token& token, long t, float* recalled,
                 float* out = nullptr) const {
        read(token, t);
        if (out) pass<true, 2>(to, from, token.decay, before.k, before.u, token.k, recalled, token.q, out);
        else if (delta) pass<true, 1>(to, from, token.decay, before.k, before.u, token.k, recalled);
        else pass<true, 0>(to, from, token.decay, before.k, before.u);
        float own = out ? dot(token.q, token.k, keys) : 0;
        for (long c = 0; c < values; c += LANES) {
            Vec error = c < value_dim ? load(token.error + c) - (delta ? load(recalled + c) : Vec{}) : Vec{};
            store(token.error + c, error), store(token.u + c, token.beta * error);
            if (out) store(out + c, load(out + c) + own * token.beta * error);
        }
    }

    // body(a vector's place in strips, its place in the tensor [rows, heads, key_dim, value_dim], lanes)
    template <class Body>
    void each_of_state(float* strips, const Tensor& state, Body body) const {
        for (long i = 0; i < key_dim; i++)
            each_vector(value_dim, VECTOR_BODY {
                body(strips + (c / STRIP * key_dim + i) * STRIP + c % STRIP, &state.at(row, head, i) + c, n);
            });
    }
    float* read_state(Space& space, const Tensor& state) const {
        float* strips = space.zeros(1, state_size).data;
        if (state) each_of_state(strips, state, [](float* own, float* other, long n) { store(own, load(other, n)); });
        return strips;
    }
    void write_state(const Tensor& state, float* strips) const {
        each_of_state(strips, state, [](float* own, float* other, long n) { store(other, load(own), n); });
    }
};

template <class Body>
void each_head(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& log_decay, const Tensor& beta,
               const Tensor& resets, bool delta, Body body) {
    parallel(v.size[0] * v.size[2], [&](long task) {
        [[maybe_unused]] WithoutSubnormals flushed;
        body(Head{q, k, v, log_decay, beta, resets, delta, task / v.size[2], task % v.size[2]});
    });
}

extern "C" void recurrence_forward(const Tensor& out, const Tensor& last, const Tensor& q, const Tensor& k,
                                   const Tensor& v, const Tensor& log_decay, const Tensor& beta,
                                   const Tensor& resets, const Tensor& first, long delta) {
    each_head(q, k, v, log_decay, beta, resets, delta, [&](const Head& h) {
        Space space = {scratch(h.state_size + 2 * h.token_size + 2 * h.values)};
        float *state = h.read_state(space, first), *recalled = space.take(1, h.values).data;
        float* output = space.take(1, h.values).data;
        Token tokens[2] = {h.blank_token(space), h.blank_token(space)};
        for (long t = 0; t < h.length; t++) {
            h.advance(state, state, tokens[t % 2], tokens[(t + 1) % 2], t, recalled, output);
            Row to = out.row(h.row, t, h.head);
            each_vector(h.value_dim, VECTOR_BODY { to.store(c, n, load(output + c)); });
        }
        const Token& final = tokens[h.length % 2];
        h.pass<false, 0>(state, state, nullptr, final.k, final.u);
        h.write_state(last, state);
    });
}

// Takes the state's gradient from after a token's write to before its decay. `found` is the state that the
// token found. Each row of `sums` [key_dim, 3 vectors] gets the terms of q's, k's and the log-decay's gradient.
static void step_back(const Head& h, const Token& token, const float* found, const float* grad_out,
                      const float* grad_recalled, float* grad_state, float* sums) {
    const long rows = h.key_dim;
    const float *keys = token.k, *decays = token.decay;
    __builtin_memset(sums, 0, 4 * 3 * LANES * h.keys);
    for (long c = 0; c < h.values; c += STRIP) {
        Vec out[2], u[2], recalled[2];
        UNROLL for (int half = 0; half < 2; half++) {
            long at = c + half * LANES;
            out[half] = load(grad_out + at), u[half] = load(token.u + at), recalled[half] = load(grad_recalled + at);
        }
        float* own = sums;
        for (long i = 0; i < rows; i++, found += STRIP, grad_state += STRIP, own += 3 * LANES) {
            Vec for_q = load(own), for_k = load(own + LANES), for_decay = load(own + 2 * LANES);
            float key = keys[i], kept = decays[i];
            UNROLL for (int half = 0; half < 2; half++) {
                Vec state = load(found + half * LANES), grad = load(grad_state + half * LANES);
                for_q += state * out[half];
                for_k += grad * u[half];
                for_k += state * recalled[half];
                grad += key * recalled[half];
                for_decay += grad * state;
                store(grad_state + half * LANES, kept * grad);
            }
            store(own, for_q), store(own + LANES, for_k), store(own + 2 * LANES, for_decay);
        }
    }
}

// to[i] = the sum of the lanes of the vector at from + i * stride
INLINE void sum_lanes(float* to, const float* from, long stride, long count) {
    for (long i = 0; i < count; i += LANES) {
        Vec block[LANES], total = {};
        load_transposed(block, from + i * stride, stride);
        UNROLL for (int lane = 0; lane < LANES; lane++) total += block[lane];
        store(to + i, total);
    }
}

// The gradient of a vector, from that of `scaled`: the vector times `scale`, which makes it a unit, and `length`.
INLINE void store_through_length(const Head& h, Row to, const float* grad, const float* scaled, float scale,
                                 float length) {
    float along = h.delta ? dot(grad, scaled, h.keys) / (length * length) : 0, factor = h.delta ? scale * length : 1;
    each_vector(h.key_dim, VECTOR_BODY { to.store(c, n, factor * (load(grad + c) - along * load(scaled + c))); });
}

// grad_q and grad_k have a row for each head, also where heads share their keys.
extern "C" void recurrence_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v,
                                    const Tensor& grad_log_decay, const Tensor& grad_beta, const Tensor& grad_first,
                                    const Tensor& grad, const Tensor& grad_last, const Tensor& q, const Tensor& k,
                                    const Tensor& v, const Tensor& log_decay, const Tensor& beta,
                                    const Tensor& resets, const Tensor& first, long delta) {
    each_head(q, k, v, log_decay, beta, resets, delta, [&](const Head& h) {
        long spans = ceil_div(h.length, REPLAYED);
        Space space = {scratch((spans + REPLAYED + 2) * h.state_size + (REPLAYED + 1) * h.token_size +
                               3 * h.values + (3 * LANES + 3) * h.keys)};
        float *grad_state = h.read_state(space, grad_last), *starts = h.read_state(space, first);
        space.take(spans, h.state_size);  // the other spans' starts follow the first
        Matrix found = space.take(REPLAYED, h.state_size), by_key = space.take(3, h.keys);
        float *recalled = space.zeros(1, h.values).data, *grad_out = space.zeros(1, h.values).data;
        float *grad_u = space.take(1, h.values).data, *sums = space.take(3 * LANES, h.keys).data;
        Token blank = h.blank_token(space), tokens[REPLAYED];
        for (Token& token : tokens) token = h.blank_token(space);

        // Runs a span from its start. The state that its token i finds goes to row i * step of `found`.
        auto replay = [&](long span, long step) {
            long count = min(REPLAYED, h.length - span * REPLAYED);
            for (long i = 0; i < count; i++)
                h.advance(found.at(i * step, 0), i ? found.at((i - 1) * step, 0) : starts + span * h.state_size,
                          i ? tokens[i - 1] : blank, tokens[i], span * REPLAYED + i, recalled);
            return count;
        };
        for (long span = 0; span < spans - 1; span++) {
            const Token& final = tokens[replay(span, 0) - 1];
            h.pass<false, 0>(starts + (span + 1) * h.state_size, found.data, nullptr, final.k, final.u);
        }

        for (long span = spans - 1; span >= 0; span--)
            for (long i = replay(span, 1) - 1; i >= 0; i--) {
                const Token& token = tokens[i];
                long t = span * REPLAYED + i;
                h.copy(grad_out, grad.row(h.row, t, h.head), h.value_dim);
                h.pass<false, 1>(grad_state, grad_state, nullptr, token.q, grad_out, token.k, grad_u);
                grad_beta.at(h.row, t, h.head) = dot(grad_u, token.error, h.values);
                Row to_v = grad_v.row(h.row, t, h.head);
                each_vector(h.value_dim, VECTOR_BODY { to_v.store(c, n, token.beta * load(grad_u + c)); });
                float to_recalled = h.delta ? -token.beta : 0;
                for (long c = 0; c < h.values; c += LANES) store(grad_u + c, to_recalled * load(grad_u + c));
                step_back(h, token, found.at(i, 0), grad_out, grad_u, grad_state, sums);

                for (int part = 0; part < 3; part++)
                    sum_lanes(by_key.at(part, 0), sums + part * LANES, 3 * LANES, h.keys);
                float *for_q = by_key.at(0, 0), *for_decay = by_key.at(2, 0);
                float own = dot(token.u, grad_out, h.values);  // q also reads the token's own write
                Vec all_features = {};
                for (long c = 0; c < h.keys; c += LANES) {
                    store(for_q + c, load(for_q + c) + own * load(token.k + c));
                    all_features += load(for_decay + c);
                }
                store_through_length(h, grad_q.row(h.row, t, h.head), for_q, token.q, token.q_scale,
                                     1 / __builtin_sqrtf(h.key_dim));
                store_through_length(h, grad_k.row(h.row, t, h.head), by_key.at(1, 0), token.k, token.k_scale, 1);
                float* to_decay = &grad_log_decay.at(h.row, t, h.head);
                if (log_decay.size[3] == 1) *to_decay = sum(all_features);
                else __builtin_memcpy(to_decay, for_decay, 4 * h.key_dim);
            }
        h.write_state(grad_first, grad_state);
    });
}

// The short convolution

struct Convolution {
    const Tensor &x, &taps, &bias, &reach;
    long length = x.size[1], channels = x.size[2], size = taps.size[0];

    // How many earlier positions a token sees. Tokens are counted through all rows.
    INLINE long earlier(long token) const {
        long most = min(token % length, size - 1);
        return reach ? min(most, reach.at<int32_t>(token / length, token % length)) : most;
    }
    INLINE Row row(const Tensor& of, long token) const { return of.row(token / length, token % length); }
    INLINE Row back(Row now, long steps) const { return {now.data - steps * x.stride[1] * x.itemsize, now.bf16}; }
    INLINE Vec tap(long steps, long c, long n) const { return load(&taps.at(size - 1 - steps) + c, n); }

    INLINE Vec total(Row now, long earlier, long c, long n) const {
        Vec total = bias ? load(&bias.at() + c, n) : Vec{};
        for (long steps = 0; steps <= earlier; steps++) total += tap(steps, c, n) * back(now, steps).load(c, n);
        return total;
    }
};

extern "C" void short_conv_forward(const Tensor& y, const Tensor& x, const Tensor& taps, const Tensor& bias,
                                   const Tensor& reach, long silu) {
    each_row(x.size[0] * x.size[1], x.size[2], [&](long token) {
        const Tensor own_x = x, own_taps = taps, own_bias = bias;  // copies, which no store can alias
        Convolution conv = {own_x, own_taps, own_bias, reach};
        Row to = conv.row(y, token), now = conv.row(x, token);
        long earlier = conv.earlier(token);
        each_vector(conv.channels, VECTOR_BODY {
            Vec total = conv.total(now, earlier, c, n);
            to.store(c, n, silu ? total * sigmoid(total) : total);
        });
    });
}

// `partial` is [parts, taps and the bias, channels]. Each part sums a fixed range of tokens.
extern "C" void short_conv_backward(const Tensor& grad_x, const Tensor& partial, const Tensor& grad, const Tensor& x,
                                    const Tensor& taps, const Tensor& bias, const Tensor& reach, long silu) {
    long tokens = x.size[0] * x.size[1], parts = partial.size[0];
    parallel(parts, [&](long part) {
        const Tensor own_x = x, own_taps = taps, own_bias = bias;
        Convolution conv = {own_x, own_taps, own_bias, reach};
        long size = conv.size, width = round_up(conv.channels, LANES);
        long start = tokens * part / parts, stop = tokens * (part + 1) / parts;
        Matrix slopes = {scratch(size * width), width};  // the totals' gradients, of the last `size` tokens
        Matrix sums = {&partial.at(part), partial.stride[1]};
        for (long token = min(stop + size - 1, tokens) - 1; token >= start; token--) {
            Row now = conv.row(x, token), grads = conv.row(grad, token), to = conv.row(grad_x, token);
            long earlier = conv.earlier(token);
            float* own = slopes.at(token % size, 0);
            each_vector(conv.channels, VECTOR_BODY {
                Vec slope = grads.load(c, n);
                if (silu) {
                    Vec total = conv.total(now, earlier, c, n), open = sigmoid(total);
                    slope *= open + total * open * (1.f - open);
                }
                store(own + c, slope);
            });
            if (token >= stop) continue;
            const float* later[16];  // by distance; null where that token does not see this one
            for (long steps = 0; steps < size; steps++) {
                bool sees = token + steps < tokens && steps <= conv.earlier(token + steps);
                later[steps] = sees ? slopes.at((token + steps) % size, 0) : nullptr;
            }
            float* bias_sum = sums.at(size, 0);
            each_vector(conv.channels, VECTOR_BODY {
                Vec total = {}, input = now.load(c, n);
                float* tap_sum = bias_sum + c;
                store(tap_sum, load(tap_sum, n) + load(own + c), n);
                for (long steps = 0; steps < size; steps++) {
                    tap_sum -= sums.row_stride;
                    if (!later[steps]) continue;
                    Vec slope = load(later[steps] + c);
                    total += conv.tap(steps, c, n) * slope;
                    store(tap_sum, load(tap_sum, n) + slope * input, n);
                }
                to.store(c, n, total);
            });
        }
    });
}

// The gated norm

enum Gating { SILU, SIGMOID, SILU_FIRST };  // as GATINGS in ops/gated_norm.py

// Puts the gate's factor and its slope in scratch space, and returns the norm's scale.
static float open_gate(float* factors, float* slopes, Row x, Row gate, long width, float eps, long gating) {
    Vec squares = {};
    each_vector(width, VECTOR_BODY {
        Vec g = gate.load(c, n), open = sigmoid(g), factor = gating == SIGMOID ? open : g * open;
        store(factors + c, factor);
        store(slopes + c, factor * (1.f - open) + (gating == SIGMOID ? Vec{} : open));
        Vec normed = gating == SILU_FIRST ? x.load(c, n) * factor : x.load(c, n);
        squares += normed * normed;
    });
    return 1 / __builtin_sqrtf(sum(squares) / width + eps);
}

extern "C" void gated_norm_forward(const Tensor& y, const Tensor& x, const Tensor& gate, const Tensor& weight,
                                   double eps, long gating) {
    long groups = x.size[1], width = x.size[2], padded = round_up(width, LANES);
    each_row(x.size[0], groups * width, [&](long token) {
        float* factors = scratch(2 * padded);
        for (long group = 0; group < groups; group++) {
            Row to = y.row(token, group), from = x.row(token, group), weights = weight.row(group);
            float scale = open_gate(factors, factors + padded, from, gate.row(token, group), width, eps, gating);
            each_vector(width, VECTOR_BODY {
                to.store(c, n, from.load(c, n) * load(factors + c) * scale * weights.load(c, n));
            });
        }
    });
}

extern "C" void gated_norm_backward(const Tensor& grad_x, const Tensor& grad_gate, const Tensor& partial,
                                    const Tensor& grad, const Tensor& x, const Tensor& gate, const Tensor& weight,
                                    double eps, long gating) {
    long groups = x.size[1], width = x.size[2], padded = round_up(width, LANES);
    each_row_summing(x.size[0], partial, [&](long token, Row sums) {
        float *factors = scratch(2 * padded), *slopes = factors + padded;
        for (long group = 0; group < groups; group++) {
            Row from = x.row(token, group), grads = grad.row(token, group), weights = weight.row(group);
            float scale = open_gate(factors, slopes, from, gate.row(token, group), width, eps, gating);
            Vec dot = {};
            each_vector(width, VECTOR_BODY {
                Vec product = grads.load(c, n) * scale * from.load(c, n) * load(factors + c);
                sums.store(group * width + c, n, sums.load(group * width + c, n) + product);
                dot += product * weights.load(c, n);
            });
            float along = sum(dot) / width * scale * scale;
            Row to_x = grad_x.row(token, group), to_gate = grad_gate.row(token, group);
            each_vector(width, VECTOR_BODY {
                Vec input = from.load(c, n), factor = load(factors + c), through_scale = input * along;
                Vec gated = grads.load(c, n) * scale * weights.load(c, n);
                if (gating == SILU_FIRST) gated -= through_scale * factor, through_scale = Vec{};
                to_x.store(c, n, gated * factor - through_scale);
                to_gate.store(c, n, gated * input * load(slopes + c));
            });
        }
    });
}
