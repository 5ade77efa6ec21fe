//! Reads an input as a series of choices. When it runs out, each is the first.

pub(super) struct Choices<'a>(pub(super) &'a [u8]);

impl Choices<'_> {
    pub(super) fn are_spent(&self) -> bool {
        self.0.is_empty()
    }

    /// A number below `end`, which is at most 256.
    pub(super) fn below(&mut self, end: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % end)
    }

    /// True once in `times`.
    pub(super) fn once_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    pub(super) fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    /// Most often one of `usual`. Otherwise it is next to a power of two, of either sign.
    pub(super) fn integer(&mut self, usual: &[i64]) -> i64 {
        if !self.once_in(16) {
            return self.pick(usual);
        }
        let magnitude = (1i64 << self.below(64)).wrapping_add(self.pick(&[0, -1, 1]));
        if self.once_in(4) { magnitude.wrapping_neg() } else { magnitude }
    }

    pub(super) fn float(&mut self) -> f64 {
        const ODD: [f64; 8] =
            [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e300, -1e300, 1e-300, 3e38, 1e10];

        self.pick(if self.0.first().is_some_and(|&byte| byte >= 224) {
            &ODD
        } else {
            &[1.0, 0.5, 0.0, 3.0, -1.0, 1e-5]
        })
    }
}
