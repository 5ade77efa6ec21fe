//! The frozen C tables between opdock and its plugins.
