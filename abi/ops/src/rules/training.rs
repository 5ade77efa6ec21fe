//! Rules for the gradients that have ops of their own, the loss, and the optimisers.

use super::*;

type Optional<'a> = Option<&'a TensorType>;

/// `other` is what the forward op read or gave, under its name.
pub(crate) fn rows_back(grad: &TensorType, name: &'static str, other: &TensorType) -> Results {
    Input("grad", grad).float()?;
    Input(name, other).float()?.shaped("grad's shape", &grad.shape)?;
    ensure!(grad.rank() > 0, "grad has rank 0, so it has no rows; reshape it to [1]");
    Ok(vec![grad.clone()])
}

pub(crate) fn get_rows_back(grad: &TensorType, ids: &TensorType, rows: usize) -> Results {
    let input = Input("grad", grad).float()?;
    let [batch @ .., _, columns] = &grad.shape[..] else {
        return Err(OpError::new(format!("{input}, but must be […,N,C]")));
    };
    Input("ids", ids).int()?.shaped("[…,N]", grad.outer_shape())?;
    one(DType::F32, [batch, &[rows, *columns]].concat())
}

pub(crate) fn repeat_back(grad: &TensorType, shape: Vec<usize>) -> Results {
    let input = Input("grad", grad).float()?;
    let is_tiled = |(part, &whole)| tiles(part, whole);
    ensure!(
        shape.len() <= grad.rank() && padded(&shape, grad.rank()).zip(&grad.shape).all(is_tiled),
        "{input}, which {shape:?} does not tile"
    );
    one(DType::F32, shape)
}

pub(crate) fn pool_2d_back(grad: &TensorType, x: &TensorType, window: Window) -> Results {
    Input("grad", grad).float()?.shaped("[N,C,OH,OW]", &pool_2d(x, window)?[0].shape)?;
    one(DType::F32, x.shape.clone())
}

pub(crate) fn flash_attn_back(
    [grad, q, k, v, lse, delta]: [&TensorType; 6],
    mask: Optional,
    ranges: Optional,
) -> Results {
    Input("k", k).float()?;
    Input("v", v).float()?;
    let forward = flash_attn([q, k, v], mask, ranges, None, true)?;
    Input("grad", grad).float()?.shaped("[T,H,Dv]", &forward[0].shape)?;
    for input in [Input("lse", lse), Input("delta", delta)] {
        input.f32()?.shaped("[T,H]", &forward[1].shape)?;
    }
    let by_token = |x: &TensorType| TensorType::new(DType::F32, [1, 0, 2].map(|at| x.shape[at]));
    Ok([q, k, v].map(by_token).into())
}

pub(crate) fn cross_entropy_loss(logits: &TensorType, labels: &TensorType) -> Results {
    let [rows, _] = Input("logits", logits).float()?.extents("[N,V]")?;
    Input("labels", labels).int()?.shaped("[N]", &[rows])?;
    one(DType::F32, [1])
}

pub(crate) fn cross_entropy_loss_back([grad, logits, labels]: [&TensorType; 3]) -> Results {
    Input("grad", grad)
        .f32()?
        .shaped("the loss's", &cross_entropy_loss(logits, labels)?[0].shape)?;
    one(DType::F32, logits.shape.clone())
}

pub(crate) fn opt_step_sgd([param, grad, rate]: [&TensorType; 3], factor: Optional) -> Results {
    Input("param", param).f32()?;
    Input("grad", grad).float()?.shaped("param's shape", &param.shape)?;
    Input("rate", rate).f32()?.shaped("one value", &[1])?;
    if let Some(factor) = factor {
        Input("factor", factor).f32()?.shaped("one value", &[1])?;
    }
    Ok(vec![param.clone()])
}

pub(crate) fn opt_step_adamw(
    [param, grad, mean, variance, rate, step]: [&TensorType; 6],
    factor: Optional,
    betas: [f64; 2],
) -> Results {
    opt_step_sgd([param, grad, rate], factor)?;
    for moment in [Input("mean", mean), Input("variance", variance)] {
        moment.f32()?.shaped("param's shape", &param.shape)?;
    }
    Input("step", step).int()?.shaped("one value", &[1])?;
    ensure!(
        betas.iter().all(|beta| (0.0..1.0).contains(beta)),
        "the betas are {betas:?}, but must be at least 0 and below 1"
    );
    Ok(vec![param.clone(); 3])
}
