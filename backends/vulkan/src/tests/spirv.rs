//! Reads from a program's SPIR-V how much shared memory it declares, once it is specialised.

use std::collections::HashMap;

use crate::driver::adapter::Caps;
use crate::driver::pipeline::Program;

const SPEC_ID: u32 = 1;
const WORKGROUP: u32 = 4;

/// The result of `OpSpecConstantOp`, for the operations that the lengths of arrays come from.
fn evaluate(operation: u32, operands: &[u32]) -> Option<u32> {
    Some(match (operation, operands) {
        (128, &[a, b]) => a.wrapping_add(b),
        (130, &[a, b]) => a.wrapping_sub(b),
        (132, &[a, b]) => a.wrapping_mul(b),
        (134, &[a, b]) => a.checked_div(b)?,
        (166, &[a, b]) => a | b,
        (167, &[a, b]) => a & b,
        (168, &[a]) => a ^ 1,
        (169, &[condition, a, b]) => [b, a][condition as usize],
        (170, &[a, b]) => (a == b).into(),
        (171, &[a, b]) => (a != b).into(),
        (172, &[a, b]) => (a > b).into(),
        (176, &[a, b]) => (a < b).into(),
        _ => return None,
    })
}

/// It is laid out as a storage buffer would be, which is the most that Vulkan lets a driver take.
pub fn shared_bytes(program: &Program, caps: &Caps) -> usize {
    let words = program.shader.spirv.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    let words = Vec::from_iter(words.skip(5));
    let given: HashMap<_, _> = program.specialisation(caps).collect();
    // By id: the values of constants, and the size and alignment of types or of what they point at.
    let (mut values, mut types) = (HashMap::new(), HashMap::<u32, (usize, usize)>::new());
    let append = |(len, most): (usize, usize), (size, alignment): (usize, usize)| {
        (len.next_multiple_of(alignment) + size, most.max(alignment))
    };
    let (mut rest, mut all) = (&words[..], (0, 1));
    while let [first, ..] = rest {
        let (instruction, later) = rest.split_at((first >> 16) as usize);
        rest = later;
        let (opcode, operands) = (first & 0xffff, &instruction[1..]);
        // OpDecorate, the constants that are true, false or one word, and OpSpecConstantOp.
        let constant = match (opcode, operands) {
            (71, &[id, SPEC_ID, number]) => given.get(&number).map(|&value| (id, value)),
            (41 | 48, &[_, id]) => Some((id, 1)),
            (42 | 49, &[_, id]) => Some((id, 0)),
            (43 | 50, &[_, id, value]) => Some((id, value)),
            (52, &[_, id, operation, ref inputs @ ..]) => {
                let known: Option<Vec<_>> =
                    inputs.iter().map(|id| values.get(id).copied()).collect();
                known.and_then(|known| Some((id, evaluate(operation, &known)?)))
            }
            _ => None,
        };
        if let Some((id, value)) = constant {
            values.entry(id).or_insert(value);
        }
        let layout = match (opcode, operands) {
            // The types: bool, numbers, vectors, arrays, structs and pointers.
            (20, _) => Some((4, 4)),
            (21 | 22, &[_, bits, ..]) => Some((bits as usize / 8, bits as usize / 8)),
            (23, &[_, part, count]) => {
                let bytes = types[&part].0 * count.next_power_of_two() as usize;
                Some((bytes, bytes))
            }
            (28, &[_, part, count]) => (types.get(&part).zip(values.get(&count)))
                .map(|(&(size, alignment), &count)| (size * count as usize, alignment)),
            (30, [_, parts @ ..]) => (parts.iter())
                .try_fold((0, 1), |so_far, part| Some(append(so_far, *types.get(part)?)))
                .map(|(len, alignment)| (len.next_multiple_of(alignment), alignment)),
            (32, &[_, WORKGROUP, target]) => types.get(&target).copied(),
            // OpVariable.
            (59, &[pointer, _, WORKGROUP, ..]) => {
                all = append(all, *types.get(&pointer).expect(program.shader.name));
                None
            }
            _ => None,
        };
        types.extend(layout.map(|layout| (operands[0], layout)));
    }
    all.0
}
