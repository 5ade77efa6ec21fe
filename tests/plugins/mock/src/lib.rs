//! A plugin whose devices the tests describe.
