//! One module for each family of ops. Each turns a node's tensors into dispatches of the shaders
//! of the same name.

pub mod columns;
pub mod convert;
pub mod dots;
pub mod elementwise;
pub mod flash_attn;
pub mod flash_attn_back;
pub mod images;
pub mod movement;
pub mod mul_mat;
pub mod operand;
pub mod recurrent;
pub mod rope;
pub mod routing;
pub mod rows;
pub mod sort;
pub mod training;
pub mod walk;
