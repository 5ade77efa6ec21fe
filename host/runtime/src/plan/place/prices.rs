//! Keeps a placement inside the budgets, by charging for memory.
//!
//! The price of a budget's bytes is raised until the search stays inside it. A device then keeps the
//! weights that save the most time for their size: attention before experts, of which each token
//! reads few. A last search, walled in by the budgets, uses up what the price left.

use super::beam::{Search, Solution, Terms};
use super::problem::{Problem, Tariff};
use crate::workspace::Budget;

/// The beam is as wide as this many steps allow, within `WIDTHS`.
const EFFORT: usize = 20_000;
const WIDTHS: (usize, usize) = (4, 1024);
/// The width while prices are sought.
const QUICK_WIDTH: usize = 6;
/// Seconds a byte: no device is as fast, or as slow.
const PRICES: (f64, f64) = (1e-15, 1e-3);
/// Enough to tell apart layers whose prices differ by a thousandth.
const BISECTIONS: usize = 16;

/// The fastest placement found inside the budgets, and whether they constrained it.
pub fn solve(
    problem: &Problem,
    tariffs: &[Tariff],
    budgets: &[Budget],
) -> Option<(Solution, bool)> {
    let search = Search::new(problem, tariffs);
    let width = (EFFORT / problem.items.len().max(1)).clamp(WIDTHS.0, WIDTHS.1);
    let run = |prices: &[f64], walls: &[Budget], width: usize| {
        let charged = |device| {
            budgets
                .iter()
                .zip(prices)
                .filter(|(budget, _)| budget.devices.contains(&device))
                .map(|(_, price)| price)
                .sum()
        };
        search.run(Terms {
            prices: &(0..tariffs.len()).map(charged).collect::<Vec<f64>>(),
            walls,
            width,
        })
    };
    let exceeds = |solution: &Solution, budget: &Budget| {
        budget.total(|device| solution.housed[device]) > budget.bytes
    };
    let exceeded =
        |solution: &Solution| budgets.iter().position(|budget| exceeds(solution, budget));

    let free = vec![0.0; budgets.len()];
    let mut solution = run(&free, &[], width)?;
    if exceeded(&solution).is_none() {
        return Some((solution, false));
    }
    let (mut enough, mut too_low) = (free.clone(), free.clone());
    for _ in 0..2 * budgets.len() {
        let Some(index) = exceeded(&solution) else { break };
        let (mut low, mut high) = (enough[index].max(PRICES.0), PRICES.1);
        for _ in 0..BISECTIONS {
            enough[index] = (low * high).sqrt();
            let trial = run(&enough, &[], QUICK_WIDTH)?;
            if exceeds(&trial, &budgets[index]) {
                low = enough[index];
            } else {
                (high, solution) = (enough[index], trial);
            }
        }
        (enough[index], too_low[index]) = (high, low);
        if exceeds(&solution, &budgets[index]) {
            break;
        }
    }
    let priced = exceeded(&solution).is_none().then_some(solution);
    let walled = [&too_low, &free].into_iter().filter_map(|prices| run(prices, budgets, width));
    priced
        .into_iter()
        .chain(walled)
        .min_by(|a, b| a.seconds.total_cmp(&b.seconds))
        .map(|best| (best, true))
}
