//! The CPU plugin of opdock.
