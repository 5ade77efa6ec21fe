//! The runtime, through its public API, over plugins that it opens with `dlopen`.

mod budgets;
mod graphs;
mod lowering;
mod movement;
mod placement;
mod properties;
mod registry;
mod replay;
mod self_test;
mod support;
