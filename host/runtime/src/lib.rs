//! Runs tensor graphs on backend plugins that it loads at run time.
