package rds_test

const childRole = "WEFT_TEST_CHILD"

func runChild(string) {}
