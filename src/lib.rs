//! Collectives for distributed jobs.
