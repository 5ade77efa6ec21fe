//! The conformance kit for opdock plugins.
