//! Tokens whose last pick and first loser are closer than `pick_by_softmax` can tell apart.

use half::bf16;

use crate::layer::Shapes;

/// `row` is the token's residual stream. The norm's factor changes no ratio, so it is left out.
pub fn is_near_tie(shapes: &Shapes, row: &[f32]) -> bool {
    let normed: Vec<_> = row.iter().zip(shapes.norm()).map(|(x, by)| f64::from(x * by)).collect();
    let logit = |weights: &[[u8; 2]]| -> f64 {
        weights.iter().zip(&normed).map(|(&by, x)| bf16::from_le_bytes(by).to_f64() * x).sum()
    };
    let (router, routing) = (shapes.router(), shapes.routing);
    let rows = router.values.bytes.as_chunks().0.chunks(shapes.hidden);
    let mut logits: Vec<_> = rows.take(routing.experts).map(logit).collect();
    logits.sort_by(|a, b| b.total_cmp(a));
    let [last, loser] = [logits[routing.top_k - 1], logits[routing.top_k]];
    let indices = [128, 512, 1024].into_iter().find(|&most| routing.experts <= most).unwrap();
    let resolution = indices as f64 * f64::from(f32::EPSILON);
    shapes.expert_groups.is_none() && last - loser < resolution * last.abs()
}
