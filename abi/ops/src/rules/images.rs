//! Rules for the ops on `[N,C,H,W]` images. The geometry is PyTorch's.

use super::*;

/// A sliding window; each field is `[h, w]`.
pub(crate) struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

/// The limit on a window's attributes, which keeps a kernel's coordinates inside 32 bits.
const MAX_STEP: usize = 1 << 15;

impl Window {
    /// How many positions the window takes, down and across.
    fn positions(&self, size: [usize; 2]) -> Checked<[usize; 2]> {
        let Self { kernel, stride, padding, dilation } = self;
        for (name, pair, least) in [
            ("kernel", kernel, 1),
            ("stride", stride, 1),
            ("padding", padding, 0),
            ("dilation", dilation, 1),
        ] {
            ensure!(
                pair.iter().all(|step| (least..=MAX_STEP).contains(step)),
                "{name} is {pair:?}, but must be from {least} to {MAX_STEP}"
            );
        }
        let reach = [0, 1].map(|i| dilation[i] * (kernel[i] - 1) + 1);
        let room = [0, 1].map(|i| size[i].saturating_add(2 * padding[i]));
        ensure!(
            reach[0] <= room[0] && reach[1] <= room[1],
            "the window spans {reach:?}, but the padded image is {room:?}"
        );
        Ok([0, 1].map(|i| (room[i] - reach[i]) / stride[i] + 1))
    }

    fn area(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }
}

fn image(x: &TensorType) -> Checked<[usize; 4]> {
    Input("x", x).float()?.extents("[N,C,H,W]")
}

pub(crate) fn im2col(x: &TensorType, window: Window) -> Results {
    let [n, c, h, w] = image(x)?;
    let [down, across] = window.positions([h, w])?;
    one(x.dtype, [n, down, across, c.saturating_mul(window.area())])
}

pub(crate) fn im2col_back(columns: &TensorType, size: [usize; 2], window: Window) -> Results {
    const FORM: &str = "[N,OH,OW,C·KH·KW]";
    let input = Input("columns", columns).float()?;
    let [n, _, _, depth] = input.extents(FORM)?;
    let [down, across] = window.positions(size)?;
    input.shaped(FORM, &[n, down, across, depth])?;
    ensure!(
        tiles(window.area(), depth),
        "{input}, whose rows are not whole {:?} windows",
        window.kernel
    );
    one(DType::F32, [n, depth / window.area(), size[0], size[1]])
}

pub(crate) fn conv_2d(
    w: &TensorType,
    x: &TensorType,
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
) -> Results {
    let [n, c, height, width] = image(x)?;
    let [filters, _, kh, kw] = Input("w", w).float()?.extents("[O,C,KH,KW]")?;
    Input("w", w).shaped("[O,C,KH,KW]", &[filters, c, kh, kw])?;
    let window = Window { kernel: [kh, kw], stride, padding, dilation };
    let [down, across] = window.positions([height, width])?;
    one(DType::F32, [n, filters, down, across])
}

fn filled_image(x: &TensorType) -> Checked<[usize; 4]> {
    let [n, c, h, w] = image(x)?;
    ensure!(h > 0 && w > 0, "{}; its images may not be empty", Input("x", x));
    Ok([n, c, h, w])
}

pub(crate) fn pool_2d(x: &TensorType, window: Window) -> Results {
    let [n, c, h, w] = filled_image(x)?;
    let [down, across] = window.positions([h, w])?;
    let Window { kernel, padding, .. } = window;
    ensure!(
        padding[0] <= kernel[0] / 2 && padding[1] <= kernel[1] / 2,
        "padding is {padding:?}, but must be at most half the kernel, {kernel:?}"
    );
    one(x.dtype, [n, c, down, across])
}

pub(crate) fn upscale(x: &TensorType, size: [usize; 2]) -> Results {
    let [n, c, _, _] = filled_image(x)?;
    one(x.dtype, [n, c, size[0], size[1]])
}
