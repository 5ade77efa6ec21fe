//! Language models on opdock.
