"""A stock scheduler for each attention rank, the placement of requests on ranks, and the budgets of a step."""
