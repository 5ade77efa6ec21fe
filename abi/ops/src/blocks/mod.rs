//! Reference codecs for the block formats.
