//! One module for each family of ops. Each turns a node's tensors into dispatches of the shaders
//! of the same name.
