//! `opdock._native`, the compiled half of the Python package. `python/opdock/_native.pyi` types it,
//! and docs/python.md is its manual.

mod convert;
mod dlpack;
mod error;
mod fine_tune;
mod gate;
mod graph;
mod model;
mod plan;
mod registry;
mod session;
mod tensor;
mod trainer;
mod workspace;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        fine_tune::FineTune,
        graph::{Graph, Value},
        model::Model,
        plan::Plan,
        registry::{Device, Registry},
        session::Session,
        tensor::Tensor,
        trainer::{Trainer, Training},
        workspace::Workspace,
    };

    #[pymodule_export]
    const DEFAULT_MODEL: &str = opdock_models::DEFAULT_MODEL;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

/// Locks a mutex. A panic has become an exception by now, and what it left is memory-safe.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
