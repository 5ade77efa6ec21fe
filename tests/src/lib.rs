//! Whole-system tests of opdock.
