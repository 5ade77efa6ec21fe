//! Draws the losses as an SVG picture.

use opdock_models::train::Step;

const SIZE: [f32; 2] = [720.0, 400.0];
/// Left, top, right and bottom of the plot.
const FRAME: [f32; 4] = [60.0, 36.0, 700.0, 356.0];
/// A longer run is drawn as the means of so many stretches.
const MOST_POINTS: usize = 1000;
const COLOURS: [&str; 2] = ["#2563eb", "#ea580c"];

pub fn svg(history: &[Step]) -> String {
    let stretch = history.len().div_ceil(MOST_POINTS).max(1);
    let training = (0..).step_by(stretch).zip(history.chunks(stretch)).map(|(before, steps)| {
        let mean = steps.iter().map(|step| step.loss).sum::<f32>() / steps.len() as f32;
        [(before + steps.len()) as f32, mean]
    });
    let held_out = (1..).zip(history).filter_map(|(n, step)| Some([n as f32, step.holdout?]));
    let lines: [Vec<_>; 2] = [training.collect(), held_out.collect()];
    let highest = lines.iter().flatten().fold(0.0, |highest, point| point[1].max(highest));
    let (steps, losses) = (ticks(history.len() as f32, 1.0), ticks(highest, 1e-4));

    let ([width, height], [left, top, right, bottom]) = (SIZE, FRAME);
    let x = |step: f32| left + (right - left) * step / steps[steps.len() - 1];
    let y = |loss: f32| bottom - (bottom - top) * loss / losses[losses.len() - 1];
    let label = |x: f32, y: f32, anchor: &str, colour: &str, text: &str| {
        format!(
            r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#
        )
    };
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<title>Loss by step</title><rect width="100%" height="100%" fill="white"/>"#.into(),
        label((left + right) / 2.0, height - 8.0, "middle", "#444", "step"),
    ];
    for &loss in &losses {
        parts.push(format!(r##"<path d="M{left} {:.1}H{right}" stroke="#ddd"/>"##, y(loss)));
        parts.push(label(left - 8.0, y(loss) + 4.0, "end", "#444", &loss.to_string()));
    }
    let step_label =
        |&step: &f32| label(x(step), bottom + 18.0, "middle", "#444", &step.to_string());
    parts.extend(steps.iter().map(step_label));
    let legend = [("training loss", left), ("held-out loss", left + 120.0)];
    for ((points, colour), (name, start)) in lines.iter().zip(COLOURS).zip(legend) {
        let Some(&[step, loss]) = points.last() else { continue };
        let places = points.iter().map(|&[step, loss]| format!("{:.1},{:.1}", x(step), y(loss)));
        let places = Vec::from_iter(places).join(" ");
        parts.extend([
            format!(
                r#"<polyline points="{places}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#
            ),
            format!(r#"<circle cx="{:.1}" cy="{:.1}" r="3" fill="{colour}"/>"#, x(step), y(loss)),
            label(start, top - 14.0, "start", colour, name),
        ]);
    }
    parts.join("\n") + "\n</svg>\n"
}

/// A few round numbers from 0 to `end` or just past it, at least `finest` apart.
fn ticks(end: f32, finest: f32) -> Vec<f32> {
    let rough = f64::from(end / 6.0).max(finest.into());
    let unit = 10f64.powf(rough.log10().floor());
    let gap = [1.0, 2.0, 5.0].into_iter().find(|gap| gap * unit >= rough).unwrap_or(10.0) * unit;
    let count = (f64::from(end) / gap).ceil().max(1.0) as u32;
    (0..=count).map(|tick| (f64::from(tick) * gap) as f32).collect()
}

#[cfg(test)]
mod tests {
    use super::ticks;

    #[test]
    fn ticks_are_round_and_cover_the_range() {
        assert_eq!(ticks(2.7, 1e-4), [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0]);
        assert_eq!(ticks(20.0, 1.0), [0.0, 5.0, 10.0, 15.0, 20.0]);
        assert_eq!(ticks(0.0, 1.0), [0.0, 1.0]);
    }
}
