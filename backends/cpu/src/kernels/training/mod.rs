//! The loss, the optimisers, and the gradients that add rows up. The other gradients are beside
//! their forward kernels.

pub mod cross_entropy;
pub mod optimisers;
pub mod sums;
