//! The GPU kernels of opdock.
