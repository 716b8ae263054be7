"""Loss terms: the loss of all of a window's rows as one batch, computed from its batches.

**Form.** An ordinary loss reduces tensors with one entry per row to a few scalars, and combines
those. Call the scalars with a gradient *terms* `t_k`, and those without one *counts* `n_j`:

    loss = sum_k a_k(n, w) * t_k + r(n, w),

where `w` are the parameters, `a_k` is a coefficient such as `10 / n_1`, and `r` is a penalty.
`recorder` extracts this expression from a run of the training step, as a `graph`.

**Rules.** If rows are independent, the value of each scalar on all rows follows from its values on
the batches `b`. It is a constant, a sum, or a mean with weights `d_b` such as the number of targets
that are not ignored. So on all rows a term is `sum_b s_kb * t_kb`, with the share `s_kb = 1` for a
sum, `d_b / sum(d)` for a mean, and 0 where `b` repeats rows of a cycled loader. The code alone does
not tell a count such as `len(x)` from a coefficient such as 2, nor whether rows are independent.
So `probing` runs one batch whole and in two parts, and `rules` accepts only what predicts the whole
from the parts.

**Plan.** Let `N` be the counts on all rows. The loss is affine in the terms, so for any `B` batches
that include all with a nonzero share,

    loss(all rows) = 1 / B * sum_b [ sum_k a_k(N, w) * (B * s_kb) * t_kb + r(N, w) ].

The bracket is the training step's own expression on batch `b`, with its counts replaced and its
terms scaled, which `substitution` does during a replay. `planning` avoids that where it can. If
`s_kb * a_k(N) / a_k(n_b)` is the same for all terms of a batch, it is just that batch's weight. If
it is also the batch's share of the rows, the loss is a plain mean: there is no plan, and later
windows skip the analysis while their `fingerprint` stays the same.

**Adaptive weights.** A factor that is computed from the parameters without a gradient, such as a
detached ratio, is a constant to the gradient. A line search needs it to be a constant of the loss
too, so replays substitute the value that it had at the start of the window. `ratios` keeps
functions of the terms for longer.

**Fallback.** If a scalar follows no rule, or the loss is not affine in the terms, the objective is
the weighted mean of the batches' losses. `analyzer` runs these steps on all ranks.
"""
