from benchmarks import campaign


def test_a_slice_of_the_fault_campaign(run_hosts):
    runs = len(campaign.KINDS)  # so each kind of fault once
    report = campaign.run(runs, run_hosts=run_hosts)
    assert report["failures"] == []
    assert report["faulty"] == report["healthy"] == {"as expected": runs}
