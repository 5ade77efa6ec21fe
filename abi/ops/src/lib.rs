//! The dtypes, block formats and ops of opdock.
