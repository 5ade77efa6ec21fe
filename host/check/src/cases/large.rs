//! Tensors past the limits that small ones never meet: a grid of 65,535 workgroups, a storage
//! range of 128 MiB, and offsets of 31 and 32 bits.

use opdock_ops::{DType, Op};

use super::{Draft, Suite};
use crate::case::{Id, Role};
use crate::values::Values;

const COLUMNS: usize = 1024;
/// Only so many rows at the end hold values, so an offset that wraps around reads zeros.
const TAIL: usize = 64;

pub(super) fn add(suite: &mut Suite, past_4_gib: bool) {
    suite.add("large", 1, |case| {
        let x = rows_past(case, Role::Input, DType::F16, 33 << 20);
        case.call("neg", [x]);
    });
    for bytes in [129 << 20].into_iter().chain(past_4_gib.then_some(4097 << 20)) {
        for (role, dtype) in [(Role::Input, DType::F16), (Role::Constant, DType::Q8_0)] {
            suite.add("large", 1, |case| {
                let table = rows_past(case, role, dtype, bytes);
                let rows = case.ty(table).rows();
                let ids = case.indices(&[3], Values::indices([rows - 1, 0, rows - TAIL]));
                case.call("get_rows", [table, ids]);
            });
        }
        for (role, tokens) in [(Role::Constant, 1), (Role::Input, 40)] {
            suite.add("large", 1, |case| {
                let experts = bytes / DType::Q8_0.row_bytes(TAIL * COLUMNS);
                let w =
                    case.dense(role, DType::Q8_0, &[experts, TAIL, COLUMNS], Values::Tail(TAIL));
                let x = case.activations(&[tokens, 1, COLUMNS]);
                let ids = case.indices(&[tokens, 1], Values::indices([experts - 1]));
                case.call("mul_mat_id", [w, x, ids]);
            });
        }
        // A narrow view whose strides span the whole tensor.
        suite.add("large", 1, |case| {
            let x = rows_past(case, Role::Input, DType::F32, bytes);
            let x = case.op(Op::Slice { x, axis: 1, start: -2, stop: COLUMNS as i64 });
            case.call("abs", [x]);
        });
    }
    // A real model's experts, with few tokens for the last one and with more than there are experts.
    for tokens in [1, 130] {
        suite.add("large", past_4_gib.into(), |case| {
            let shape @ [experts, rows, columns] = [128, 5120, 8192];
            let w = case.dense(Role::Constant, DType::Q8_0, &shape, Values::Tail(rows));
            let x = case.activations(&[tokens, 1, columns]);
            let ids = case.indices(&[tokens, 1], Values::indices([experts - 1]));
            case.call("mul_mat_id", [w, x, ids]);
        });
    }
}

fn rows_past(case: &mut Draft, role: Role, dtype: DType, bytes: usize) -> Id {
    case.dense(role, dtype, &[bytes / dtype.row_bytes(COLUMNS), COLUMNS], Values::Tail(TAIL))
}
