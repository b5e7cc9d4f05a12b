// Kernels that work a row at a time. Its file in ops/ says what each computes; results come first.
#pragma once
#include "vector.h"

// Dropout and norms

INLINE Bits mix(Bits x) {
    x = (x ^ x >> 16) * 0x21F0AAAD;
    x = (x ^ x >> 15) * 0x735A2D97;
    return x ^ x >> 15;
}

static void dropout_add_row(const Tensor& total, const Tensor& branch, const Tensor& residual, double rate,
                            const Tensor& keys, long row) {
    Row to = total.row(row), from = branch.row(row), past = residual.row(row);
    uint64_t key = keys ? keys.at<uint64_t>(row) : 0;
    uint32_t threshold = rate * (1 << 24);
    float boost = 1 / (1 - rate);
    bool drops = bool(keys), adds = bool(residual);
    each_vector(total.size[1], VECTOR_BODY {
        Vec x = from.load(c, n);
        if (drops) {
            Bits hash = mix(mix(((Bits)lane_numbers() + uint32_t(c)) ^ uint32_t(key)) ^ uint32_t(key >> 32));
            x = hash >> 8 >= threshold ? x * boost : Vec{};
        }
        to.store(c, n, adds ? past.load(c, n) + x : x);
    });
}

INLINE float inverse_rms(Row x, long width, float eps) {
    Vec squares = {};
    each_vector(width, VECTOR_BODY { squares += x.load(c, n) * x.load(c, n); });
    return 1 / __builtin_sqrtf(sum(squares) / width + eps);
}

// `whole` is the scale, and then `along`, of a whole row of which x is a part.
static void norm_row(Row to, Row x, Row weight, long width, float eps, const float* whole = nullptr) {
    float scale = whole ? whole[0] : inverse_rms(x, width, eps);
    each_vector(width, VECTOR_BODY { to.store(c, n, x.load(c, n) * scale * weight.load(c, n)); });
}

static void norm_gradient_row(Row to, Row grad, Row past, Row x, Row weight, long width, float eps,
                              Row grad_weight, const float* whole = nullptr) {
    float scale = whole ? whole[0] : inverse_rms(x, width, eps);
    Vec dot = {};
    each_vector(width, VECTOR_BODY {
        Vec product = grad.load(c, n) * x.load(c, n) * scale;
        grad_weight.store(c, n, grad_weight.load(c, n) + product);
        dot += product * weight.load(c, n);
    });
    float along = (whole ? whole[1] : sum(dot) / width) * scale;
    each_vector(width, VECTOR_BODY {
        Vec through = scale * (grad.load(c, n) * weight.load(c, n) - x.load(c, n) * along);
        to.store(c, n, past.data ? through + past.load(c, n) : through);
    });
}

// body(row, sums) for each row. Each row of `partial` sums a fixed range of rows, whatever the threads do.
template <class Body>
void each_row_summing(long rows, const Tensor& partial, Body body) {
    long parts = partial.size[0];
    parallel(parts, [&](long part) {
        for (long row = rows * part / parts; row < rows * (part + 1) / parts; row++)
            body(row, partial.row(part));
    });
}

extern "C" void dropout_add(const Tensor& total, const Tensor& branch, const Tensor& residual, double rate,
                            const Tensor& keys) {
    each_row(total.size[0], total.size[1],
             [&](long row) { dropout_add_row(total, branch, residual, rate, keys, row); });
}

extern "C" void row_dots(const Tensor& dots, const Tensor& a, const Tensor& b, const Tensor& weight) {
    each_row(a.size[0], a.size[1], [&](long row) {
        Row one = a.row(row), other = b.row(row), weights = weight.row();
        Vec dot = {};
        each_vector(a.size[1], VECTOR_BODY {
            dot += one.load(c, n) * other.load(c, n) * (weights.data ? weights.load(c, n) : splat(1));
        });
        dots.at(row) = sum(dot);
    });
}

// Without a branch, the norm of `total` as it is.
extern "C" void rms_norm_forward(const Tensor& normed, const Tensor& total, const Tensor& residual,
                                 const Tensor& branch, const Tensor& weight, double eps, double rate,
                                 const Tensor& keys, const Tensor& whole) {
    each_row(total.size[0], total.size[1], [&](long row) {
        if (branch) dropout_add_row(total, branch, residual, rate, keys, row);
        norm_row(normed.row(row), total.row(row), weight.row(), total.size[1], eps, (float*)whole.row(row).data);
    });
}

extern "C" void rms_norm_backward(const Tensor& grad_x, const Tensor& partial, const Tensor& grad,
                                  const Tensor& grad_total, const Tensor& x, const Tensor& weight,
                                  double eps, const Tensor& whole) {
    each_row_summing(x.size[0], partial, [&](long row, Row sums) {
        norm_gradient_row(grad_x.row(row), grad.row(row), grad_total.row(row), x.row(row), weight.row(),
                          x.size[1], eps, sums, (float*)whole.row(row).data);
    });
}

// A row's mean, and the inverse of its standard deviation.
struct Moments {
    float mean, scale;

    Moments(Row x, long width, float eps) {
        Vec total = {}, squares = {};
        each_vector(width, VECTOR_BODY { total += x.load(c, n); });
        mean = sum(total) / width;
        each_vector(width, VECTOR_BODY {
            Vec centred = lane_numbers() < int(n) ? x.load(c, n) - mean : Vec{};
            squares += centred * centred;
        });
        scale = 1 / __builtin_sqrtf(sum(squares) / width + eps);
    }
    INLINE Vec unit(Vec x) const { return (x - mean) * scale; }
};

// Without a branch, the norm of x as it is. With one, x is first made their total.
extern "C" void layer_norm_forward(const Tensor& normed, const Tensor& x, const Tensor& residual,
                                   const Tensor& branch, const Tensor& weight, const Tensor& bias, double eps,
                                   double rate, const Tensor& keys) {
    each_row(x.size[0], x.size[1], [&](long row) {
        if (branch) dropout_add_row(x, branch, residual, rate, keys, row);
        Row to = normed.row(row), from = x.row(row), weights = weight.row(), biases = bias.row();
        Moments moments(from, x.size[1], eps);
        each_vector(x.size[1], VECTOR_BODY {
            to.store(c, n, moments.unit(from.load(c, n)) * weights.load(c, n) + biases.load(c, n));
        });
    });
}

// A row of `partial` has the weight's sums, then the bias's.
extern "C" void layer_norm_backward(const Tensor& grad_x, const Tensor& partial, const Tensor& grad,
                                    const Tensor& grad_total, const Tensor& x, const Tensor& weight, double eps) {
    long width = x.size[1];
    each_row_summing(x.size[0], partial, [&](long row, Row sums) {
        Row to = grad_x.row(row), from = x.row(row), grads = grad.row(row), weights = weight.row();
        Moments moments(from, width, eps);
        Vec dot = {}, total = {};
        each_vector(width, VECTOR_BODY {
            Vec slope = grads.load(c, n), product = slope * moments.unit(from.load(c, n));
            sums.store(c, n, sums.load(c, n) + product);
            sums.store(width + c, n, sums.load(width + c, n) + slope);
            dot += product * weights.load(c, n), total += slope * weights.load(c, n);
        });
        float along = sum(dot) / width, level = sum(total) / width;
        Row past = grad_total.row(row);
        each_vector(width, VECTOR_BODY {
            Vec weighted = grads.load(c, n) * weights.load(c, n);
            Vec through = moments.scale * (weighted - level - moments.unit(from.load(c, n)) * along);
            to.store(c, n, past.data ? through + past.load(c, n) : through);
        });
    });
}

// QK-norm and RoPE

// The features after the first two halves stay as they are.
static void rotate_row(Row to, Row x, Row cos, Row sin, long half, long size, float direction) {
    each_vector(half, VECTOR_BODY {
        Vec left = x.load(c, n), right = x.load(half + c, n), along = cos.load(c, n),
            across = direction * sin.load(c, n);
        to.store(c, n, left * along - right * across);
        to.store(half + c, n, right * along + left * across);
    });
    if (to.data != x.data)
        each_vector(size - 2 * half, VECTOR_BODY { to.store(2 * half + c, n, x.load(2 * half + c, n)); });
}

extern "C" void norm_rope_forward(const Tensor& y, const Tensor& x, const Tensor& weight, double eps,
                                  const Tensor& cos, const Tensor& sin) {
    long tokens = y.size[1], heads = y.size[2], size = y.size[3];
    each_row(y.size[0] * tokens, heads * size, [&](long row) {
        long batch = row / tokens, token = row % tokens;
        for (long head = 0; head < heads; head++) {
            Row to = y.row(batch, token, head), from = x.row(batch, token, head);
            Row normed = !weight ? from : cos ? Row{(char*)scratch(size), false} : to;
            if (weight) norm_row(normed, from, weight.row(), size, eps);
            if (cos) rotate_row(to, normed, cos.row(token), sin.row(token), cos.size[1], size, 1);
        }
    });
}

extern "C" void norm_rope_backward(const Tensor& grad_x, const Tensor& partial, const Tensor& grad,
                                   const Tensor& x, const Tensor& weight, double eps, const Tensor& cos,
                                   const Tensor& sin) {
    long tokens = grad.size[1], heads = grad.size[2], size = grad.size[3];
    each_row_summing(grad.size[0] * tokens, partial, [&](long row, Row sums) {
        long batch = row / tokens, token = row % tokens;
        for (long head = 0; head < heads; head++) {
            Row to = grad_x.row(batch, token, head), from = grad.row(batch, token, head);
            Row turned = !cos ? from : weight ? Row{(char*)scratch(size), false} : to;
            if (cos) rotate_row(turned, from, cos.row(token), sin.row(token), cos.size[1], size, -1);
            if (weight)
                norm_gradient_row(to, turned, {}, x.row(batch, token, head), weight.row(), size, eps, sums);
        }
    });
}

// SwiGLU

INLINE Vec sigmoid(Vec x) { return x < -64.f ? Vec{} : 1.f / (1.f + exponential(-x)); }

extern "C" void swiglu_forward(const Tensor& y, const Tensor& gate, const Tensor& up) {
    each_row(y.size[0], y.size[1], [&](long row) {
        Row to = y.row(row), gates = gate.row(row), ups = up.row(row);
        each_vector(y.size[1], VECTOR_BODY {
            Vec g = gates.load(c, n);
            to.store(c, n, g * sigmoid(g) * ups.load(c, n));
        });
    });
}

extern "C" void swiglu_backward(const Tensor& grad_gate, const Tensor& grad_up, const Tensor& grad,
                                const Tensor& gate, const Tensor& up) {
    each_row(grad.size[0], grad.size[1], [&](long row) {
        Row to_gate = grad_gate.row(row), to_up = grad_up.row(row), grads = grad.row(row),
            gates = gate.row(row), ups = up.row(row);
        each_vector(grad.size[1], VECTOR_BODY {
            Vec g = gates.load(c, n), s = sigmoid(g), silu = g * s, slope = grads.load(c, n);
            to_gate.store(c, n, (s + silu * (1.f - s)) * slope * ups.load(c, n));
            to_up.store(c, n, silu * slope);
        });
    });
}

// Attention's gate

extern "C" void gate_forward(const Tensor& y, const Tensor& x, const Tensor& gate) {
    each_row(y.size[0], y.size[1], [&](long row) {
        Row to = y.row(row), from = x.row(row), gates = gate.row(row);
        each_vector(y.size[1], VECTOR_BODY { to.store(c, n, from.load(c, n) * sigmoid(gates.load(c, n))); });
    });
}

extern "C" void gate_backward(const Tensor& grad_x, const Tensor& grad_gate, const Tensor& grad, const Tensor& x,
                              const Tensor& gate) {
    each_row(x.size[0], x.size[1], [&](long row) {
        Row to_x = grad_x.row(row), to_gate = grad_gate.row(row);
        Row grads = grad.row(row), from = x.row(row), gates = gate.row(row);
        each_vector(x.size[1], VECTOR_BODY {
            Vec open = sigmoid(gates.load(c, n)), passed = grads.load(c, n) * open;
            to_x.store(c, n, passed);
            to_gate.store(c, n, passed * (1.f - open) * from.load(c, n));
        });
    });
}

// Residual scalars and value embeddings

extern "C" void blend_forward(const Tensor& y, const Tensor& x, const Tensor& first, double a, double b) {
    each_row(y.size[0], y.size[1], [&](long row) {
        Row to = y.row(row), one = x.row(row), other = first.row(row);
        each_vector(y.size[1], VECTOR_BODY {
            to.store(c, n, float(a) * one.load(c, n) + float(b) * other.load(c, n));
        });
    });
}

// A row of `partial` has a's sum, then b's.
extern "C" void blend_backward(const Tensor& grad_x, const Tensor& grad_first, const Tensor& partial,
                               const Tensor& grad, const Tensor& past, const Tensor& x, const Tensor& first,
                               double a, double b) {
    each_row_summing(x.size[0], partial, [&](long row, Row sums) {
        Row to_x = grad_x.row(row), to_first = grad_first.row(row), grads = grad.row(row), pasts = past.row(row);
        Row one = x.row(row), other = first.row(row);
        Vec dot_a = {}, dot_b = {};
        each_vector(x.size[1], VECTOR_BODY {
            Vec slope = grads.load(c, n);
            dot_a += slope * one.load(c, n), dot_b += slope * other.load(c, n);
            to_x.store(c, n, float(a) * slope);
            to_first.store(c, n, float(b) * slope + pasts.load(c, n));
        });
        float* totals = (float*)sums.data;
        totals[0] += sum(dot_a), totals[1] += sum(dot_b);
    });
}

// y = v + the gated row. Given grad_gates, v is the gradient, and y that to the row.
extern "C" void gated_rows(const Tensor& y, const Tensor& grad_gates, const Tensor& v, const Tensor& gates,
                           const Tensor& ids, const Tensor& table, double scale) {
    long tokens = y.size[1], heads = y.size[2], size = y.size[3];
    each_row(y.size[0] * tokens, heads * size, [&](long row) {
        long batch = row / tokens, token = row % tokens, id = ids.at<int64_t>(batch, token);
        bool here = 0 <= id && id < table.size[0];
        for (long head = 0; head < heads; head++) {
            Row to = y.row(batch, token, head), from = v.row(batch, token, head);
            Row entries = table.row(here ? id : 0, head * size);
            auto entry = VECTOR_BODY { return here ? entries.load(c, n) : Vec{}; };
            float open = sigmoid(gates.row(batch, token, head).load(0, 1))[0], gain = scale * open;
            if (!grad_gates) {
                each_vector(size, VECTOR_BODY { to.store(c, n, from.load(c, n) + gain * entry(c, n)); });
                continue;
            }
            Vec dot = {};
            each_vector(size, VECTOR_BODY {
                Vec passed = gain * from.load(c, n);
                dot += passed * entry(c, n);
                to.store(c, n, passed);
            });
            grad_gates.row(batch, token, head).store(0, 1, splat(sum(dot) * (1 - open)));
        }
    });
}

// The other activations, in the order of ACTIVATIONS in ops/activations.py

enum Activation { GEGLU, CLAMPED_GLU, RELU2, GELU, GELU_EXACT };

struct Curve {
    Vec value, slope;
};

template <Activation KIND>
INLINE Curve gate_curve(Vec x, float limit) {
    if constexpr (KIND == RELU2) {
        Vec positive = x < 0.f ? Vec{} : x;
        return {positive * positive, 2.f * positive};
    } else if constexpr (KIND == CLAMPED_GLU) {
        Vec g = x > limit ? splat(limit) : x, s = sigmoid(1.702f * g);
        return {g * s, x > limit ? Vec{} : s + 1.702f * g * s * (1.f - s)};
    } else if constexpr (KIND == GELU_EXACT) {  // erfc by Abramowitz and Stegun's 7.1.26, within 1.5e-7
        Vec t = 1.f / (1.f + .231641888f * (x < 0.f ? -x : x)), bell = exponential(-.5f * x * x), tail = {};
        UNROLL for (float a : {1.061405429f, -1.453152027f, 1.421413741f, -.284496736f, .254829592f})
            tail = (tail + a) * t;
        tail *= .5f * bell;
        Vec below = x < 0.f ? tail : 1.f - tail;
        return {x * below, below + .398942280f * x * bell};
    } else {  // (1 + tanh(z)) / 2 = sigmoid(2 z)
        Vec square = x * x, s = sigmoid(1.595769122f * x * (1.f + .044715f * square));
        return {x * s, s + x * s * (1.f - s) * 1.595769122f * (1.f + .134145f * square)};
    }
}

template <Activation KIND>
static void activate(const Tensor& y, const Tensor& grad_x, const Tensor& x, float limit) {
    constexpr bool GATED = KIND <= CLAMPED_GLU;
    long width = y.size[1];
    each_row(y.size[0], width, [&](long row) {
        Row hidden = y.row(row), to = grad_x.row(row), from = x.row(row);
        auto up_curve = VECTOR_BODY {
            Vec one = splat(1), up = GATED ? from.load(width + c, n) : one;
            if (KIND != CLAMPED_GLU) return Curve{up, one};
            Vec clamped = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
            return Curve{clamped + 1.f, clamped == up ? one : Vec{}};
        };
        if (!grad_x)
            return each_vector(width, VECTOR_BODY {
                hidden.store(c, n, gate_curve<KIND>(from.load(c, n), limit).value * up_curve(c, n).value);
            });
        each_vector(width, VECTOR_BODY {
            Curve gate = gate_curve<KIND>(from.load(c, n), limit), up = up_curve(c, n);
            Vec grad = hidden.load(c, n);
            to.store(c, n, grad * gate.slope * up.value);
            if (GATED) to.store(width + c, n, grad * gate.value * up.slope);
        });
    });
}

// Writes y; or, given grad_x, reads y's gradient.
extern "C" void activation(const Tensor& y, const Tensor& grad_x, const Tensor& x, long kind, double limit) {
    static constexpr decltype(&activate<GELU>) KINDS[] = {activate<GEGLU>, activate<CLAMPED_GLU>,
                                                          activate<RELU2>, activate<GELU>, activate<GELU_EXACT>};
    KINDS[kind](y, grad_x, x, limit);
}

// The head. A `cap` of 0 was not given.

static Row soft_capped(Row x, long width, float cap) {
    Row to = {(char*)scratch(width), false};
    each_vector(width, VECTOR_BODY { to.store(c, n, cap * hyperbolic_tangent(x.load(c, n) * (1 / cap))); });
    return to;
}

extern "C" void logit_statistics(const Tensor& statistics, const Tensor& logits, const Tensor& targets,
                                 double softcap) {
    long width = logits.size[1];
    float cap = softcap;
    // On AVX2 a task has several rows, so that each can arrive during the exponentials of the one before.
    each_row(logits.size[0], LANES == 8 ? min(width, 1 << 12) : width, [&](long row) {
        Row x = logits.row(row), next = logits.row(row + 1);
        if (cap) x = soft_capped(x, width, cap);
        auto read = VECTOR_BODY {
            return n == LANES ? x.load(c, n) : lane_numbers() < int(n) ? x.load(c, n) : splat(-INF);
        };
        Vec tops = splat(-INF), total = {};
        each_vector(width, VECTOR_BODY { tops = larger(tops, read(c, n)); });
        float top = tops[0];
        for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
        auto argument = BODY(long i) { return x.load(i * LANES, LANES) - top; };
        each_exponential(width / LANES, argument, BODY(long i, Vec power) {
            if (LANES == 8) __builtin_prefetch(next.data + i * LANES * logits.itemsize, 0, 2);
            total += power;
        });
        if (long n = width % LANES) total += exponential(read(width - n, n) - top);
        long target = targets.at<int64_t>(row);
        statistics.at(0, row) = top;
        statistics.at(1, row) = top + __builtin_logf(sum(total));
        statistics.at(2, row) = 0 <= target && target < width ? x.load(target, 1)[0] : 0;
    });
}

template <bool CAPPED>
static void logit_gradient_row(Row to, long width, long target, float lse, float scale, float target_scale,
                               float cap) {
    Row x = CAPPED ? soft_capped(to, width, cap) : to;
    auto slope = VECTOR_BODY { return scale * exponential(x.load(c, n) - lse); };
    auto through_cap = BODY(long c, long n, Vec grad) {
        if (!CAPPED) return grad;
        Vec bent = x.load(c, n) * (1 / cap);
        return grad * (1.f - bent * bent);
    };
    bool here = 0 <= target && target < width;
    Vec at_target = here ? through_cap(target, 1, slope(target, 1) - target_scale) : Vec{};
    each_exponential(width / LANES, BODY(long i) { return x.load(i * LANES, LANES) - lse; },
                     BODY(long i, Vec power) {
                         to.store(i * LANES, LANES, through_cap(i * LANES, LANES, scale * power));
                     });
    if (long n = width % LANES) to.store(width - n, n, through_cap(width - n, n, slope(width - n, n)));
    if (here) to.store(target, 1, at_target);
}

extern "C" void logit_gradient(const Tensor& logits, const Tensor& targets, const Tensor& lse,
                               const Tensor& softmax_scale, const Tensor& target_scale, double softcap) {
    auto gradient = softcap ? logit_gradient_row<true> : logit_gradient_row<false>;
    each_row(logits.size[0], logits.size[1], [&](long row) {
        gradient(logits.row(row), logits.size[1], targets.at<int64_t>(row), lse.at(row), softmax_scale.at(row),
                 target_scale.at(row), softcap);
    });
}

// Experts

// out[slots[t, k]] = gates[t, k] * x[t], and dots[t, k] = x[t] . y[slots[t, k]]. All but out, x and slots may
// be absent.
extern "C" void spread(const Tensor& out, const Tensor& dots, const Tensor& x, const Tensor& y,
                       const Tensor& slots, const Tensor& gates) {
    each_row(x.size[0], x.size[1], [&](long token) {
        for (long k = 0; k < slots.size[1]; k++) {
            long slot = slots.at<int64_t>(token, k);
            Row to = out.row(slot), from = x.row(token), other = y.row(slot);
            float gate = gates ? gates.at(token, k) : 1;
            Vec dot = {};
            if (slot >= 0) each_vector(x.size[1], VECTOR_BODY { to.store(c, n, gate * from.load(c, n)); });
            if (slot >= 0 && dots)
                each_vector(x.size[1], VECTOR_BODY { dot += from.load(c, n) * other.load(c, n); });
            if (dots) dots.at(token, k) = sum(dot);
        }
    });
}

extern "C" void combine(const Tensor& out, const Tensor& y, const Tensor& slots, const Tensor& gates) {
    each_row(out.size[0], out.size[1], [&](long token) {
        each_vector(out.size[1], VECTOR_BODY {
            Vec total = {};
            for (long k = 0; k < slots.size[1]; k++)
                if (long slot = slots.at<int64_t>(token, k); slot >= 0)
                    total += (gates ? gates.at(token, k) : 1) * y.row(slot).load(c, n);
            out.row(token).store(c, n, total);
        });
    });
}
