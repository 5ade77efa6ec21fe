//! The ops of linear-attention and state-space layers.

pub mod gated_delta_net;
pub mod ssm_conv;
