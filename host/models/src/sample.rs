//! Chooses the next token from logits: greedily, or by temperature, top-k and top-p.

use crate::error::{Error, Result};

/// How to choose tokens. The default is greedy.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps the likeliest `top_k` tokens; 0 keeps all.
    pub top_k: usize,
    /// Of those, keeps the fewest whose probabilities reach `top_p`.
    pub top_p: f32,
    /// The same seed gives the same choices.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 40, top_p: 0.95, seed: 0 }
    }
}

impl Sampling {
    /// Sets [`temperature`](Self::temperature).
    #[must_use]
    pub fn with_temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Sets [`top_k`](Self::top_k).
    #[must_use]
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Sets [`top_p`](Self::top_p).
    #[must_use]
    pub fn with_top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Sets [`seed`](Self::seed).
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Refuses a temperature that is negative or not finite, and a `top_p` outside 0 to 1.
    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_p, .. } = *self;
        let fault = if !(0.0..=f32::MAX).contains(&temperature) {
            format!("\"temperature\" is {temperature}, but must be finite, and 0 or more")
        } else if !(0.0..=1.0).contains(&top_p) {
            format!("\"top_p\" is {top_p}, but must be from 0 to 1")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }

    /// How many of the likeliest tokens it chooses from, as a context's
    /// [`top_k`](crate::ContextOptions::top_k); 0 is all.
    pub fn candidates(&self) -> usize {
        if self.temperature <= 0.0 { 1 } else { self.top_k }
    }
}

/// A token that may come next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// Its id.
    pub token: u32,
    /// Its logit.
    pub logit: f32,
}

impl Candidate {
    /// Every token, from a whole row of logits.
    pub(crate) fn all(logits: &[f32]) -> impl Iterator<Item = Self> {
        (0..).zip(logits).map(|(token, &logit)| Self { token, logit })
    }
}

/// A seeded source of choices.
pub struct Sampler {
    sampling: Sampling,
    random: fastrand::Rng,
    /// Tokens with their logits, and later with their weights.
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    /// Starts the sequence of choices that the seed stands for.
    pub fn new(sampling: Sampling) -> Self {
        Self { sampling, random: fastrand::Rng::with_seed(sampling.seed), candidates: Vec::new() }
    }

    /// Chooses a token from a whole row of logits. Of equal ones, the first ranks higher.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.draw(Candidate::all(logits))
    }

    /// Chooses one of the candidates that [`feed_top`](crate::Context::feed_top) gave.
    pub fn choose(&mut self, candidates: &[Candidate]) -> Result<u32> {
        self.draw(candidates.iter().copied())
    }

    fn draw(&mut self, offered: impl Iterator<Item = Candidate>) -> Result<u32> {
        self.sampling.check()?;
        let Sampling { temperature, top_p, .. } = self.sampling;
        let (candidates, top_k) = (&mut self.candidates, self.sampling.candidates());
        candidates.clear();
        candidates.extend(offered.map(|Candidate { token, logit }| (token, logit)));
        let best = candidates.iter().map(|&(_, logit)| logit).fold(f32::NEG_INFINITY, f32::max);
        if !best.is_finite() || candidates.iter().any(|(_, logit)| logit.is_nan()) {
            return Err(Error::Invalid(
                "the model's logits are not finite; its weights may be damaged".into(),
            ));
        }

        let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if (1..candidates.len()).contains(&top_k) {
            candidates.select_nth_unstable_by(top_k, likelier);
            candidates.truncate(top_k);
        }
        if let [(only, _)] = candidates[..] {
            return Ok(only);
        }
        candidates.sort_unstable_by(likelier);
        for (_, value) in candidates.iter_mut() {
            *value = ((*value - best) / temperature).exp();
        }
        let kept = reach(candidates, f64::from(top_p));
        let chosen = reach(&candidates[..=kept], self.random.f64());
        Ok(candidates[chosen].0)
    }
}

/// The index at which the running sum of the weights reaches `share` of their total.
fn reach(candidates: &[(u32, f32)], share: f64) -> usize {
    let weights = candidates.iter().map(|&(_, weight)| f64::from(weight));
    let goal = share * weights.clone().sum::<f64>();
    let mut sum = 0.0;
    let short = weights.take_while(|weight| {
        sum += weight;
        sum < goal
    });
    short.count().min(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each token is drawn, where the probabilities at temperature 1 are 0.1, 0.4, 0.2 and 0.3.
    fn shares(temperature: f32, top_k: usize, top_p: f32) -> [f64; 4] {
        const DRAWS: usize = 40_000;
        let mut sampler = Sampler::new(Sampling { temperature, top_k, top_p, seed: 1 });
        let mut shares = [0.0; 4];
        for _ in 0..DRAWS {
            shares[sampler.sample(&[0.1f32, 0.4, 0.2, 0.3].map(f32::ln)).unwrap() as usize] +=
                1.0 / DRAWS as f64;
        }
        shares
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        for (found, weights) in [
            (shares(0.0, 0, 1.0), [0.0, 1.0, 0.0, 0.0]),
            (shares(1.0, 0, 1.0), [1.0, 4.0, 2.0, 3.0]),
            (shares(0.5, 0, 1.0), [1.0, 16.0, 4.0, 9.0]),
            (shares(1.0, 2, 1.0), [0.0, 4.0, 0.0, 3.0]),
            (shares(1.0, 0, 0.75), [0.0, 4.0, 2.0, 3.0]),
            (shares(1.0, 0, 0.0), [0.0, 1.0, 0.0, 0.0]),
        ] {
            let total: f64 = weights.iter().sum();
            let close = |(found, weight): (&f64, f64)| {
                (found - weight / total).abs() < 0.01 && (*found == 0.0) == (weight == 0.0)
            };
            assert!(found.iter().zip(weights).all(close), "{found:?} against {weights:?}");
        }
    }

    #[test]
    fn settings_out_of_range_are_refused() {
        let usual = Sampling::default();
        assert!(usual.with_temperature(50.0).with_top_p(1.0).check().is_ok());
        for wrong in [-0.1, f32::NAN, f32::INFINITY] {
            assert!(usual.with_temperature(wrong).check().is_err());
            assert!(usual.with_top_p(wrong).check().is_err());
        }
        let only = [Candidate { token: 0, logit: 0.0 }];
        assert!(Sampler::new(usual.with_top_p(1.1)).choose(&only).is_err());
    }

    #[test]
    fn greedy_takes_the_first_of_equals_and_refuses_nan() {
        let mut sampler = Sampler::new(Sampling::default());
        assert_eq!(sampler.sample(&[1.0, 3.0, 3.0]).unwrap(), 1);
        assert!(sampler.sample(&[1.0, f32::NAN]).is_err());
        assert!(sampler.sample(&[]).is_err());
    }
}
