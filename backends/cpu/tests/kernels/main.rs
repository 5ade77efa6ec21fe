//! What the conformance kit cannot see: every instruction level, packed against plain, which
//! nodes fuse, and that the number of threads changes no bit.

mod attention;
mod harness;
mod products;
mod replay;
mod streaming;
