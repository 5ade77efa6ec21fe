//! Results large enough to be stored past the caches.

use opdock_sdk::Role;
use opdock_sdk::ops::Attrs;

use crate::harness::Graph;

#[test]
fn long_odd_rows_of_a_large_sum_are_whole() {
    let (rows, len) = (3, 2_800_001);
    let a: Vec<_> = (0..rows * len).map(|i| (i % 65_521) as f32).collect();
    let b: Vec<_> = (0..len).map(|i| (i % 251) as f32).collect();
    let sums: Vec<_> = a.iter().zip(b.iter().cycle()).map(|(a, b)| f64::from(a + b)).collect();

    let mut graph = Graph::default();
    let (a, b) = (graph.floats(&[rows, len], &a), graph.floats(&[len], &b));
    let out = graph.node("add", &[Some(&a), Some(&b)], Attrs::new(), Role::Output);
    graph.check("a large sum", &out, &sums, 0.0);
}
